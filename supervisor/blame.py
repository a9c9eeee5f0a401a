"""Finds the request that breaks the engine. No I/O.

A device error surfaces later than its cause, so only running suspects apart can tell who is guilty.

- Each fault is a strike against the requests in its step. Progress wipes a request's strikes.
- After one strike nothing changes, since most faults do not repeat.
- After a second, the step's requests are split in two groups, and each is tried alone on the engine.
  A new token acquits a request. A group that fails is split again.
- A request that fails alone, again and again in the same way, is convicted. Each of those engines had just
  passed its canary, and the more such faults have lately gone unexplained, the more proof it takes.
- Requests that are acquitted apart and yet fail together again are kept apart until they finish.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..contract.faults import FaultKind

MAX_REPLAYS_WITHOUT_PROGRESS = 32
_SOLO_FAULTS_TO_CONVICT = 2
_MORE_FOR_KILLS = 3  # the kernel's out-of-memory killer looks like an operator, but so does an operator
_MOST_FOR_NOISE = 8
_NOISE_WINDOW_S = 30.0
_NOISE_WINDOW_RESTARTS = 20  # for a large model, whose faults cannot come quickly
_UNWELL_WINDOW_S = 120.0  # outlasts the backoff between engines that fail their canary


class Verdict(Enum):
    GUILTY = auto()
    UNLUCKY = auto()  # it cannot make progress, yet nothing shows that it is to blame


@dataclass
class Record:
    has_spoken: bool = False  # it has produced a token
    strikes: int = 0
    solo_strikes: int = 0
    solo_kind: FaultKind | None = None
    was_acquitted: bool = False


class _PastFault(NamedTuple):
    at: float
    kind: FaultKind | None  # None if the engine itself was unwell
    suspects: set[int]  # those that have made no progress since


class Blame:
    def __init__(self) -> None:
        self.restart_s = 0.0
        self.records: dict[int, Record] = {}
        self.on_trial: set[int] = set()
        self._groups: deque[set[int]] = deque()
        self._accused: set[int] = set()  # everyone in a group or on trial
        self._quarrels: list[tuple[set[int], set[int]]] = []
        self._faults: deque[_PastFault] = deque(maxlen=64)

    @property
    def is_open(self) -> bool:
        return any(self.records[request].strikes for request in self._accused)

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

    def add(self, request: int) -> None:
        self.records[request] = Record()

    def remove(self, request: int) -> None:
        del self.records[request]
        self._release(request)
        for left, right in self._quarrels:
            left.discard(request)
            right.discard(request)
        self._quarrels = [(left, right) for left, right in self._quarrels if left and right]

    def note_progress(self, request: int, *, is_token: bool) -> None:
        record = self.records[request]
        if record.strikes:
            record.strikes = record.solo_strikes = 0
            for fault in self._faults:
                fault.suspects.discard(request)
        record.has_spoken |= is_token
        if is_token and request in self._accused:
            record.was_acquitted = True
            self._release(request)

    def note_unhealthy_engine(self, now: float) -> None:
        """A fault that no request can have caused, which casts doubt on the evidence so far."""
        self._faults.append(_PastFault(now, None, set()))
        for record in self.records.values():
            record.solo_strikes = 0

    def note_fault(self, suspects: set[int], kind: FaultKind, now: float) -> dict[int, Verdict]:
        was_trial = bool(suspects & self.on_trial)
        for request in suspects:
            record = self.records[request]
            record.strikes += 1
            streak = record.solo_strikes if record.solo_kind == kind else 0
            record.solo_strikes, record.solo_kind = streak + 1 if len(suspects) == 1 else 0, kind
        verdicts = {
            request: verdict for request in suspects if (verdict := self._judge(request, was_trial, now))
        }
        self._faults.append(_PastFault(now, kind, set(suspects)))
        if was_trial or any(self.records[request].strikes > 1 for request in suspects):
            self._split(suspects - verdicts.keys())
        for request, verdict in verdicts.items():
            if verdict == Verdict.GUILTY:
                # It explains the quarrels that it was part of.
                self._quarrels = [sides for sides in self._quarrels if request not in sides[0] | sides[1]]
        return verdicts

    def accuse(self, requests: set[int]) -> None:
        """Put a group at the back of the line for a trial."""
        if requests:
            self._groups.append(requests)
            self._accused |= requests

    def begin_trial(self) -> None:
        assert not self.on_trial
        self.on_trial = self._groups.popleft()

    def adjourn(self) -> None:
        """The trial's engine has gone. Those who have no result yet will be tried again."""
        group, self.on_trial = self.on_trial, set()
        self.accuse(group)

    def close(self) -> None:
        self.on_trial, self._accused = set(), set()
        self._groups.clear()

    def _judge(self, request: int, was_trial: bool, now: float) -> Verdict | None:
        record = self.records[request]
        window_s = max(_NOISE_WINDOW_S, _NOISE_WINDOW_RESTARTS * self.restart_s)
        windows_s = {record.solo_kind: window_s, None: max(window_s, _UNWELL_WINDOW_S)}
        noise = sum(
            now - fault.at < windows_s.get(fault.kind, 0) and not fault.suspects for fault in self._faults
        )
        # A request that has run well before has that in its favour.
        needed = _SOLO_FAULTS_TO_CONVICT + record.has_spoken + min(noise, _MOST_FOR_NOISE)
        needed += _MORE_FOR_KILLS if record.solo_kind == FaultKind.KILLED else 0
        if was_trial and record.solo_strikes >= needed:
            return Verdict.GUILTY
        return Verdict.UNLUCKY if record.strikes >= MAX_REPLAYS_WITHOUT_PROGRESS else None

    def _split(self, suspects: set[int]) -> None:
        for request in suspects:
            self._release(request)
        ordered = sorted(suspects, key=lambda request: (self.records[request].strikes, request))
        # Streams that were doing well until newcomers joined them are likely innocent, and go first.
        left = {request for request in suspects if self.records[request].has_spoken}
        if not left or left == suspects:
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
