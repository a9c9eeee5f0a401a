"""Finds the request that breaks the engine. No I/O.

A device error surfaces later than its cause, so only running suspects apart can tell who is guilty.

- Each fault is a strike against the requests in its step. Real progress wipes a request's strikes
  (`evidence.py`). Hanging up does not: they pass to a retry with the same fingerprint.
- After one strike nothing changes, since most faults do not repeat.
- After a second, the step's requests are split in two groups, and each is tried alone on the engine.
  Real progress in decoding acquits a request. A group that fails is split again.
- A request that fails alone, again and again in the same way, is convicted. Each of those engines had just
  passed its canary, and the more such faults have lately gone unexplained, the more proof it takes.
- Requests that are acquitted apart and yet fail together again are kept apart until they finish.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from cachetools import LRUCache

from ...contract.faults import LONG_RUN_STEPS, FaultKind
from .fault_history import Evidence, Gain

MAX_REPLAYS_WITHOUT_PROGRESS = 32
_SOLO_FAULTS_TO_CONVICT = 2
_MORE_FOR_KILLS = 3  # a kill may be the kernel's, for want of memory, but may also be an operator's
_MOST_FOR_NOISE = 8
_NOISE_WINDOW_S = 30.0
_NOISE_WINDOW_RESTARTS = 20  # for a large model, whose faults cannot come quickly
_UNWELL_WINDOW_S = 120.0  # outlasts the backoff between engines that fail their canary
_MAX_REMEMBERED = 4096
_REMEMBERED_S = 600.0


class Verdict(Enum):
    GUILTY = auto()
    UNLUCKY = auto()  # it cannot make progress, yet nothing shows that it is to blame


@dataclass
class Record:
    fingerprint: str
    evidence: Evidence = field(default_factory=Evidence)
    position: int = 0
    num_decode_steps: int = 0
    faults_without_progress: int = 0
    was_acquitted: bool = False
    needs_trial: bool = False  # a retry that has inherited strikes

    @property
    def has_spoken(self) -> bool:
        return self.num_decode_steps > 0

    @property
    def strikes(self) -> int:
        return self.evidence.strikes

    def note_fault(self, kind: FaultKind, *, is_alone: bool) -> None:
        # A retry that has run well, and fails where the first try did not, has met another fault.
        if LONG_RUN_STEPS <= self.num_decode_steps < self.evidence.num_decode_steps - LONG_RUN_STEPS:
            self.evidence.rewind(self.position, self.num_decode_steps)
        self.evidence.note_fault(kind, is_alone=is_alone)
        self.faults_without_progress += 1


class _PastFault(NamedTuple):
    at: float
    kind: FaultKind | None  # None if the engine itself was unwell
    suspects: set[Evidence]  # of those that have made no real progress since


class Blame:
    def __init__(self) -> None:
        self.restart_s = 0.0
        self.records: dict[int, Record] = {}
        self.on_trial: set[int] = set()
        self._groups: deque[set[int]] = deque()
        self._accused: set[int] = set()  # everyone in a group or on trial
        self._quarrels: list[tuple[set[int], set[int]]] = []
        self._faults: deque[_PastFault] = deque(maxlen=64)
        self._abandoned: LRUCache[str, tuple[Evidence, float]] = LRUCache(_MAX_REMEMBERED)
        self._suspects_had_last_turn = False

    @property
    def is_open(self) -> bool:
        return self._has_strikes(self._accused)

    @property
    def has_accused(self) -> bool:
        return bool(self._accused)

    def is_accused(self, request: int) -> bool:
        return request in self._accused

    def opponents(self, request: int) -> set[int]:
        """Those that it must not run with."""
        sides = (
            right if request in left else left for left, right in self._quarrels if request in left | right
        )
        return set().union(*sides)

    def add(self, request: int, fingerprint: str, now: float) -> None:
        self.records[request] = Record(fingerprint)
        if (abandoned := self._abandoned.pop(fingerprint, None)) and now - abandoned[1] < _REMEMBERED_S:
            self._inherit(request, abandoned[0])

    def remove(self, request: int, now: float, *, may_be_retried: bool) -> None:
        record = self.records.pop(request)
        self._release(request)
        for left, right in self._quarrels:
            left.discard(request)
            right.discard(request)
        self._quarrels = [(left, right) for left, right in self._quarrels if left and right]
        if not may_be_retried or not any(record.evidence.weight):
            return
        # The retry may have come before the hang-up was seen, or while the step was hung.
        if retries := [copy for copy in self._untested_copies(record.fingerprint) if copy > request]:
            self._inherit(retries[0], record.evidence)
        else:
            self._abandoned[record.fingerprint] = record.evidence, now

    def forget_abandoned(self) -> None:
        self._abandoned.clear()

    def note_progress(self, request: int, position: int, gain: Gain) -> None:
        record = self.records[request]
        record.position = position
        record.num_decode_steps += gain is Gain.DECODE
        if gain is not Gain.FIRST_TOKEN:
            record.faults_without_progress = 0
        had_strikes = bool(record.strikes)
        if record.evidence.note_progress(position, gain):
            record.needs_trial = False
            for fault in self._faults if had_strikes else ():
                fault.suspects.discard(record.evidence)
        self._accuse_if_caught_up(request)
        if gain is Gain.DECODE and not record.strikes and request in self._accused:
            record.was_acquitted = True
            self._release(request)

    def note_unhealthy_engine(self, now: float) -> None:
        """A fault that no request can have caused, which casts doubt on the evidence so far."""
        self._faults.append(_PastFault(now, None, set()))
        for record in self.records.values():
            record.evidence.note_unhealthy_engine()

    def note_fault(
        self, suspects: set[int], kind: FaultKind, now: float, *, is_alone: bool
    ) -> dict[int, Verdict]:
        was_trial = bool(suspects & self.on_trial)
        for request in suspects:
            self.records[request].note_fault(kind, is_alone=is_alone)
        verdicts = {
            request: verdict for request in suspects if (verdict := self._judge(request, was_trial, now))
        }
        self._faults.append(_PastFault(now, kind, {self.records[request].evidence for request in suspects}))
        if any(self.records[request].strikes > 1 for request in suspects):
            self._split(suspects - verdicts.keys())
        elif was_trial:
            self._split(suspects & self.on_trial)  # and not the streams that ran beside these newcomers
        for request in [request for request, verdict in verdicts.items() if verdict == Verdict.GUILTY]:
            # It explains the quarrels that it was part of.
            self._quarrels = [sides for sides in self._quarrels if request not in sides[0] | sides[1]]
            # A moment later, these would have been refused on arrival.
            verdicts |= dict.fromkeys(
                self._untested_copies(self.records[request].fingerprint), Verdict.GUILTY
            )
        return verdicts

    def accuse(self, requests: set[int]) -> None:
        """Put a group at the back of the line for a trial."""
        if requests:
            self._groups.append(requests)
            self._accused |= requests

    def begin_trial(self) -> None:
        assert not self.on_trial
        # Newcomers get every other turn, or they would wait for each suspect's replay.
        turns = self._groups if self._suspects_had_last_turn else ()
        self.on_trial = next((group for group in turns if not self._has_strikes(group)), self._groups[0])
        self._groups.remove(self.on_trial)
        self._suspects_had_last_turn = self._has_strikes(self.on_trial)

    def adjourn(self) -> None:
        """The trial's engine has gone. Those who have no result yet will be tried again."""
        group, self.on_trial = self.on_trial, set()
        self.accuse(group)

    def close(self) -> None:
        self.on_trial, self._accused = set(), set()
        self._groups.clear()

    def _has_strikes(self, requests: set[int]) -> bool:
        return any(self.records[request].strikes for request in requests)

    def _untested_copies(self, fingerprint: str) -> list[int]:
        records = self.records.items()
        return [
            each for each, record in records if record.fingerprint == fingerprint and not record.has_spoken
        ]

    def _inherit(self, request: int, evidence: Evidence) -> None:
        record = self.records[request]
        record.evidence = max(evidence, record.evidence, key=lambda each: each.weight)
        record.needs_trial = record.strikes > 1
        self._accuse_if_caught_up(request)

    def _accuse_if_caught_up(self, request: int) -> None:
        """A retry runs with the others for as long as it only repeats what went well before."""
        record = self.records[request]
        if (
            record.needs_trial
            and record.num_decode_steps + LONG_RUN_STEPS >= record.evidence.num_decode_steps
        ):
            record.needs_trial = False
            self._release(request)
            self.accuse({request})

    def _judge(self, request: int, was_trial: bool, now: float) -> Verdict | None:
        record, evidence = self.records[request], self.records[request].evidence
        window_s = max(_NOISE_WINDOW_S, _NOISE_WINDOW_RESTARTS * self.restart_s)
        windows_s = {evidence.solo_kind: window_s, None: max(window_s, _UNWELL_WINDOW_S)}
        noise = sum(
            now - fault.at < windows_s.get(fault.kind, 0) and not fault.suspects for fault in self._faults
        )
        # A request that has run well before has that in its favour.
        needed = _SOLO_FAULTS_TO_CONVICT + bool(evidence.num_decode_steps) + min(noise, _MOST_FOR_NOISE)
        needed += _MORE_FOR_KILLS if evidence.solo_kind == FaultKind.KILLED else 0
        if was_trial and evidence.solo_strikes >= needed:
            return Verdict.GUILTY
        return Verdict.UNLUCKY if record.faults_without_progress >= MAX_REPLAYS_WITHOUT_PROGRESS else None

    def _split(self, suspects: set[int]) -> None:
        for request in suspects:
            self._release(request)
        ordered = sorted(suspects, key=lambda request: (self.records[request].strikes, request))
        # Streams that were doing well until newcomers joined them are likely innocent, and go first.
        left = {request for request in suspects if self.records[request].has_spoken}
        if not left and len({self.records[request].fingerprint for request in suspects}) == 1:
            left = set(ordered[:1])  # one copy can stand for all
        elif not left or left == suspects:
            left = set(ordered[: len(ordered) // 2])
        right = suspects - left
        if all(any(self.records[request].was_acquitted for request in side) for side in (left, right)):
            self._quarrels.append((set(left), set(right)))
        self.accuse(left)
        self.accuse(right)

    def _release(self, request: int) -> None:
        if request in self._accused:
            self._accused.remove(request)
            self.on_trial.discard(request)
            self._groups = deque(rest for group in self._groups if (rest := group - {request}))
