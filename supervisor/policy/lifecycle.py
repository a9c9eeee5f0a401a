"""One replica's engines, one after another, and the restart budget.

The budget counts engines in a row that fail through no fault of a request: they do not start, fail their
canary, or die within a minute with no work done and no suspect. Any progress on a request resets the count.
"""

from enum import StrEnum

from ...contract.faults import RESTART_BUDGET, FaultKind

FENCED_S = 60.0
_FIRST_BACKOFF_S = 0.25
_STABLE_AFTER_S = 60.0


class ReplicaState(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    FENCED = "fenced"  # out of restarts, and tried again only every FENCED_S


_TRANSITIONS = {
    ReplicaState.WAITING: {ReplicaState.STARTING},
    ReplicaState.STARTING: {ReplicaState.READY, ReplicaState.STOPPING},
    ReplicaState.READY: {ReplicaState.STOPPING},
    ReplicaState.STOPPING: {ReplicaState.WAITING, ReplicaState.FENCED},
    ReplicaState.FENCED: {ReplicaState.STARTING},
}


class Replica:
    def __init__(self, index: int) -> None:
        self.index = index
        self.state = ReplicaState.WAITING
        self.num_failed_engines = 0
        self.step: frozenset[int] | None = None  # the requests in the step that is running
        self.requests: dict[int, int] = {}  # the requests placed on it, each with its number of jobs
        self.unaccepted: set[int] = set()  # those that its engine has not yet acknowledged
        self.leaving: set[int] = set()  # those that have ended, but may still be in its step
        self.started_at = 0.0
        self._start_at = float("-inf")
        self._ready_at = 0.0
        self._has_worked = False

    @property
    def is_out_of_restarts(self) -> bool:
        return self.num_failed_engines >= RESTART_BUDGET and self.state != ReplicaState.READY

    @property
    def is_dependable(self) -> bool:
        """Ready, or expected back after one quick restart."""
        return self.state == ReplicaState.READY or self.num_failed_engines == 0

    def is_due(self, now: float) -> bool:
        return self.state in (ReplicaState.WAITING, ReplicaState.FENCED) and now >= self._start_at

    def add(self, request: int, num_jobs: int) -> None:
        self.requests[request] = num_jobs
        self.unaccepted.add(request)

    def remove(self, request: int) -> None:
        del self.requests[request]
        self.unaccepted.discard(request)
        self.leaving.discard(request)

    def start(self, now: float) -> None:
        self._enter(ReplicaState.STARTING)
        self.started_at = now
        self._has_worked = False

    def become_ready(self, now: float) -> None:
        self._enter(ReplicaState.READY)
        self._ready_at = now

    def note_work(self) -> None:
        self._has_worked = True
        self.num_failed_engines = 0

    def retire(self) -> None:
        assert not self.requests
        self._enter(ReplicaState.STOPPING)
        self.step = None

    def fail(self, kind: FaultKind, *, has_suspects: bool, now: float) -> None:
        if self.state == ReplicaState.READY and now - self._ready_at > _STABLE_AFTER_S:
            self.num_failed_engines = 0
        is_broken = self.state == ReplicaState.STARTING or kind in (FaultKind.CANARY, FaultKind.NODE_LOST)
        died_idle = not has_suspects and not self._has_worked and now - self._ready_at <= _STABLE_AFTER_S
        self.num_failed_engines += is_broken or died_idle
        self.retire()

    def note_gone(self, now: float) -> None:
        self._enter(ReplicaState.FENCED if self.is_out_of_restarts else ReplicaState.WAITING)
        backoff_s = (
            0.0
            if self.num_failed_engines <= 1
            else _FIRST_BACKOFF_S * 2 ** min(self.num_failed_engines - 2, RESTART_BUDGET)
        )
        self._start_at = now + (FENCED_S if self.is_out_of_restarts else backoff_s)

    def _enter(self, state: ReplicaState) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state
