"""One replica's engines, one after another, and the restart budget.

The budget counts engines in a row that fail through no fault of a request: they do not start, fail their
canary, or die within a minute with no work done and no suspect. Any progress on a request resets the count.
"""

from enum import StrEnum

from ...contract.faults import RESTART_BUDGET, FaultKind
from ..trust import Trust
from .standby import Standby, StandbyState

FENCED_S = 60.0
_FIRST_BACKOFF_S = 0.25
_STABLE_AFTER_S = 60.0
_SHORTEST_LIFE_S = 60.0  # of an engine that has grown, or a load that needs the memory would get no work done
_WRONG_ANSWERS = (FaultKind.CANARY, FaultKind.NAN)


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
        self.standby = Standby()
        self.trust = Trust.NOTHING  # for its next engine
        self.has_cold_start = True  # its latest engine was not waiting with its weights loaded
        self.has_grown = False  # its engine's memory is past the bound
        self.started_at = 0.0
        self._start_at = float("-inf")
        self._ready_at = 0.0
        self._has_worked = False
        self._has_unresolved_fault = False  # no request has made progress since its last fault

    @property
    def is_out_of_restarts(self) -> bool:
        return self.num_failed_engines >= RESTART_BUDGET and self.state != ReplicaState.READY

    @property
    def is_dependable(self) -> bool:
        """Ready, or expected back after one quick restart."""
        return self.state == ReplicaState.READY or self.num_failed_engines == 0

    @property
    def is_settled(self) -> bool:
        """Ready, and no request is waiting for the first work of this engine."""
        return self.state == ReplicaState.READY and (self._has_worked or not self.requests)

    @property
    def is_taking_over(self) -> bool:
        """Its next engine will be ready in a moment, and has the pages of the last."""
        is_starting = self.state == ReplicaState.STARTING
        is_warm = not self.has_cold_start if is_starting else self.standby.is_warm
        return self.state != ReplicaState.READY and is_warm and self.trust is Trust.STANDBY_AND_PAGES

    def is_due_for_replacement(self, now: float) -> bool:
        """An engine that has grown waits for a standby that is starting, unless standbys are failing."""
        awaits_standby = self.standby.state == StandbyState.STARTING and not self.standby.is_failing
        is_old_enough = now - self._ready_at >= _SHORTEST_LIFE_S
        return self.has_grown and self.is_settled and is_old_enough and not awaits_standby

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
        self.has_cold_start = self.trust is Trust.NOTHING or not self.standby.is_warm
        self.standby.give_up_for_engine()
        self._has_worked = self.has_grown = False

    def become_ready(self, now: float) -> None:
        self._enter(ReplicaState.READY)
        self._ready_at = now
        self.trust = Trust.STANDBY_AND_PAGES

    def note_work(self) -> None:
        self._has_worked, self._has_unresolved_fault = True, False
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
        if is_broken or kind in _WRONG_ANSWERS:
            self.trust = Trust.NOTHING
        elif self._has_unresolved_fault:
            self.distrust_pages()
        self._has_unresolved_fault = True
        self.retire()

    def distrust_pages(self) -> None:
        self.trust = min(self.trust, Trust.STANDBY)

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
