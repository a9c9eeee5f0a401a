"""Finds the poison request, the one that breaks the engine, by bisecting the batch.

A device error surfaces later than its cause, so the only way to find the cause is to run requests apart.

- Each fault counts against the requests in its step, the suspects. Real progress resets a request's count
  (`fault_history.py`). Hanging up does not: the count passes to a retry with the same fingerprint.
- After one fault nothing changes, since most faults do not repeat.
- After a second, the suspects are split into two groups, and each gets an isolation run, in which it has
  an engine to itself. Real progress in decoding clears a request. A group that fails is split again.
- A request that fails alone, again and again in the same way, is poison. Each of those engines had just
  passed its canary, and the more faults have lately gone unexplained, the more failures it takes.
- Groups that are cleared apart but fail together again are an incompatible pair, and never share a replica.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from cachetools import TTLCache

from ...contract.faults import LONG_RUN_STEPS, FaultKind
from ..evidence import EVIDENCE_S, Suspected
from .fault_history import FaultHistory, ProgressKind

MAX_REPLAYS_WITHOUT_PROGRESS = 32
_SOLO_FAULTS_FOR_POISON = 2
# SIGKILL may mean that the request exhausted memory, but an operator sends the same signal.
_EXTRA_FAULTS_FOR_KILLS = 3
_MAX_EXTRA_FAULTS_FOR_UNEXPLAINED = 8
_UNEXPLAINED_WINDOW_S = 30.0
_UNEXPLAINED_WINDOW_RESTARTS = 20  # a large model restarts slowly, so its faults are far apart
_UNHEALTHY_WINDOW_S = 120.0  # longer than the backoff between engines that fail their canary
_MAX_ABANDONED = 4096


class RejectReason(Enum):
    POISON = auto()
    NO_PROGRESS = auto()  # engines keep failing under it, but nothing shows that it is the cause


@dataclass
class RequestHealth:
    fingerprint: str
    history: FaultHistory = field(default_factory=FaultHistory)
    position: int = 0
    num_decode_steps: int = 0
    faults_without_progress: int = 0
    was_cleared: bool = False
    needs_isolation: bool = False  # it is a retry, and has inherited faults

    @property
    def has_output(self) -> bool:
        """Whether a decode step has given it a token."""
        return self.num_decode_steps > 0

    @property
    def num_faults(self) -> int:
        return self.history.num_faults

    def note_fault(self, kind: FaultKind, *, is_alone: bool) -> None:
        # A retry that ran for long, and failed well before the first attempt did, met a different fault.
        if LONG_RUN_STEPS <= self.num_decode_steps < self.history.num_decode_steps - LONG_RUN_STEPS:
            self.history.rewind(self.position, self.num_decode_steps)
        self.history.note_fault(kind, is_alone=is_alone)
        self.faults_without_progress += 1


class _PastFault(NamedTuple):
    at: float
    kind: FaultKind | None  # None if no request can have caused it
    suspects: set[FaultHistory]  # those with no real progress since; if none is left, it is unexplained


class Isolator:
    def __init__(self) -> None:
        self.restart_s = 0.0
        self.health: dict[int, RequestHealth] = {}
        self.running: set[int] = set()  # the group that has its isolation run now
        self._queue: deque[set[int]] = deque()  # the groups that wait for theirs
        self._isolated: set[int] = set()  # the requests of all those groups
        self._incompatible_pairs: list[tuple[set[int], set[int]]] = []
        self._faults: deque[_PastFault] = deque(maxlen=64)
        # By fingerprint, for callers who hung up. It expires on the caller's clock, which may be simulated.
        self._now = 0.0
        self._abandoned: TTLCache[str, FaultHistory] = TTLCache(_MAX_ABANDONED, EVIDENCE_S, lambda: self._now)
        self._suspects_had_last_turn = False

    @property
    def is_active(self) -> bool:
        return bool(self._isolated)

    def is_isolated(self, request: int) -> bool:
        """Whether it may run only in an isolation run."""
        return request in self._isolated

    def has_faults(self, requests: set[int]) -> bool:
        return any(self.health[request].num_faults for request in requests)

    def incompatible_with(self, request: int) -> set[int]:
        pairs = self._incompatible_pairs
        sides = (right if request in left else left for left, right in pairs if request in left | right)
        return set().union(*sides)

    def add(self, request: int, fingerprint: str, now: float) -> None:
        self.health[request] = RequestHealth(fingerprint)
        self._now = now
        if history := self._abandoned.pop(fingerprint, None):
            self._inherit(request, history)

    def remove(self, request: int, now: float, *, may_be_retried: bool) -> None:
        health = self.health.pop(request)
        self._release(request)
        for left, right in self._incompatible_pairs:
            left.discard(request)
            right.discard(request)
        self._incompatible_pairs = [pair for pair in self._incompatible_pairs if all(pair)]
        if not may_be_retried or not any(health.history.severity):
            return
        # The retry may have come before the hang-up was seen, or while the step was hung.
        if retries := [copy for copy in self._untested_copies(health.fingerprint) if copy > request]:
            self._inherit(retries[0], health.history)
        else:
            self._now = now
            self._abandoned[health.fingerprint] = health.history

    def suspects(self, now: float) -> list[Suspected]:
        """Every request with faults against it, whether or not its caller is still there."""
        self._now = now
        histories = [
            *self._abandoned.items(),
            *((each.fingerprint, each.history) for each in self.health.values()),
        ]
        return [history.as_record(fingerprint) for fingerprint, history in histories if history.num_faults]

    def restore(self, record: Suspected, now: float) -> None:
        """Another server's suspect, which is treated as if its caller had hung up here."""
        self._now = now
        self._abandoned[record.fingerprint] = FaultHistory.of(record)

    def forget_abandoned(self) -> None:
        self._abandoned.clear()

    def note_progress(self, request: int, position: int, kind: ProgressKind) -> None:
        health = self.health[request]
        health.position = position
        health.num_decode_steps += kind is ProgressKind.DECODE
        if kind is not ProgressKind.FIRST_TOKEN:
            health.faults_without_progress = 0
        had_faults = bool(health.num_faults)
        if health.history.note_progress(position, kind):
            health.needs_isolation = False
            for fault in self._faults if had_faults else ():
                fault.suspects.discard(health.history)
        self._isolate_if_caught_up(request)
        if request in self._isolated and kind is ProgressKind.DECODE and not health.num_faults:
            health.was_cleared = True
            self._release(request)

    def note_unhealthy_engine(self, now: float) -> None:
        """A fault that no request can have caused. The device may have caused the earlier ones too."""
        self._faults.append(_PastFault(now, None, set()))
        for health in self.health.values():
            health.history.note_unhealthy_engine()

    def note_fault(
        self, suspects: set[int], kind: FaultKind, now: float, *, is_alone: bool
    ) -> dict[int, RejectReason]:
        """Returns the requests to reject."""
        was_isolated = bool(suspects & self.running)
        for request in suspects:
            self.health[request].note_fault(kind, is_alone=is_alone)
        rejected = {
            request: reason
            for request in suspects
            if (reason := self._reason_to_reject(request, was_isolated, now))
        }
        self._faults.append(_PastFault(now, kind, {self.health[request].history for request in suspects}))
        if any(self.health[request].num_faults > 1 for request in suspects):
            self._split(suspects - rejected.keys())
        elif was_isolated:
            self._split(suspects & self.running)  # but not the streams that ran beside this untested group
        for poison in [request for request, reason in rejected.items() if reason == RejectReason.POISON]:
            # The poison explains why these groups failed together.
            self._incompatible_pairs = [
                (left, right) for left, right in self._incompatible_pairs if poison not in left | right
            ]
            # The quarantine would have refused these copies, had they come a moment later.
            copies = self._untested_copies(self.health[poison].fingerprint)
            rejected |= dict.fromkeys(copies, RejectReason.POISON)
        return rejected

    def isolate(self, requests: set[int]) -> None:
        """Queue a group for an isolation run."""
        if requests:
            self._queue.append(requests)
            self._isolated |= requests

    def begin_run(self) -> None:
        assert not self.running
        # Untested groups get every other turn, or they would wait for each suspect's replay.
        groups = self._queue if self._suspects_had_last_turn else ()
        self.running = next((group for group in groups if not self.has_faults(group)), self._queue[0])
        self._queue.remove(self.running)
        self._suspects_had_last_turn = self.has_faults(self.running)

    def abort_run(self) -> None:
        """The run's engine has gone. The requests that have no result yet go back in the queue."""
        group, self.running = self.running, set()
        self.isolate(group)

    def end_if_no_suspects(self) -> None:
        """Untested groups need no isolation run once no suspect is left."""
        if self._isolated and not self.running and not self.has_faults(self._isolated):
            self._isolated.clear()
            self._queue.clear()

    def _untested_copies(self, fingerprint: str) -> list[int]:
        return [
            request
            for request, health in self.health.items()
            if health.fingerprint == fingerprint and not health.has_output
        ]

    def _inherit(self, request: int, history: FaultHistory) -> None:
        health = self.health[request]
        health.history = max(history, health.history, key=lambda each: each.severity)
        health.needs_isolation = health.num_faults > 1
        self._isolate_if_caught_up(request)

    def _isolate_if_caught_up(self, request: int) -> None:
        """A retry runs with the others until it nears the place where the first attempt failed."""
        health = self.health[request]
        if (
            health.needs_isolation
            and health.num_decode_steps + LONG_RUN_STEPS >= health.history.num_decode_steps
        ):
            health.needs_isolation = False
            self._release(request)
            self.isolate({request})

    def _reason_to_reject(self, request: int, was_isolated: bool, now: float) -> RejectReason | None:
        health = self.health[request]
        if was_isolated and health.history.num_solo_faults >= self._solo_faults_needed(health.history, now):
            return RejectReason.POISON
        if health.faults_without_progress >= MAX_REPLAYS_WITHOUT_PROGRESS:
            return RejectReason.NO_PROGRESS
        return None

    def _solo_faults_needed(self, history: FaultHistory, now: float) -> int:
        window_s = max(_UNEXPLAINED_WINDOW_S, _UNEXPLAINED_WINDOW_RESTARTS * self.restart_s)
        windows_s = {history.solo_kind: window_s, None: max(window_s, _UNHEALTHY_WINDOW_S)}
        num_unexplained = sum(
            now - fault.at < windows_s.get(fault.kind, 0) and not fault.suspects for fault in self._faults
        )
        return (
            _SOLO_FAULTS_FOR_POISON
            + bool(history.num_decode_steps)  # a request that has decoded before is less likely to be poison
            + min(num_unexplained, _MAX_EXTRA_FAULTS_FOR_UNEXPLAINED)
            + (_EXTRA_FAULTS_FOR_KILLS if history.solo_kind == FaultKind.KILLED else 0)
        )

    def _split(self, suspects: set[int]) -> None:
        for request in suspects:
            self._release(request)
        ordered = sorted(suspects, key=lambda request: (self.health[request].num_faults, request))
        # Streams that were decoding until new requests joined them are likely harmless, and go first.
        left = {request for request in suspects if self.health[request].has_output}
        if not left and len({self.health[request].fingerprint for request in suspects}) == 1:
            left = set(ordered[:1])  # they are copies, so one run tests them all
        elif not left or left == suspects:
            left = set(ordered[: len(ordered) // 2])
        right = suspects - left
        if all(any(self.health[request].was_cleared for request in side) for side in (left, right)):
            self._incompatible_pairs.append((set(left), set(right)))
        self.isolate(left)
        self.isolate(right)

    def _release(self, request: int) -> None:
        if request in self._isolated:
            self._isolated.remove(request)
            self.running.discard(request)
            self._queue = deque(rest for group in self._queue if (rest := group - {request}))
