"""One replica's engines, one after another, and the restart budget. No I/O.

The budget counts engines in a row that were of no use: those that fail to start, fail their canary, or die
young with no work done and no request to suspect. Any progress on a request refills it.
"""

from enum import StrEnum

from ...contract.faults import FaultKind

RESTART_BUDGET = 8
FENCED_S = 60.0
_FIRST_BACKOFF_S = 0.25
_YOUNG_S = 60.0


class State(StrEnum):
    WAITING = "waiting"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    FENCED = "fenced"


_TRANSITIONS = {
    State.WAITING: {State.STARTING},
    State.STARTING: {State.READY, State.STOPPING},
    State.READY: {State.STOPPING},
    State.STOPPING: {State.WAITING, State.FENCED},
    State.FENCED: {State.STARTING},
}


class Replica:
    def __init__(self, index: int) -> None:
        self.index = index
        self.state = State.WAITING
        self.num_useless = 0
        self.step: frozenset[int] | None = None  # the requests in the step that is running
        self.loads: dict[int, int] = {}  # the requests that it has, with their numbers of jobs
        self.unaccepted: set[int] = set()  # those that it may still be taking in
        self.leaving: set[int] = set()  # those that have ended, but may still be in its step
        self.started_at = 0.0
        self._start_at = float("-inf")
        self._ready_at = 0.0
        self._has_worked = False

    @property
    def is_spent(self) -> bool:
        return self.num_useless >= RESTART_BUDGET and self.state != State.READY

    @property
    def is_dependable(self) -> bool:
        """Ready, or expected back after one quick restart."""
        return self.state == State.READY or self.num_useless == 0

    def is_due(self, now: float) -> bool:
        return self.state in (State.WAITING, State.FENCED) and now >= self._start_at

    def start(self, now: float) -> None:
        self._enter(State.STARTING)
        self.started_at = now
        self._has_worked = False

    def become_ready(self, now: float) -> None:
        self._enter(State.READY)
        self._ready_at = now

    def note_work(self) -> None:
        self._has_worked = True
        self.num_useless = 0

    def retire(self) -> None:
        self._enter(State.STOPPING)
        self.step = None
        self.loads.clear()
        self.unaccepted.clear()

    def fail(self, kind: FaultKind, *, has_suspects: bool, now: float) -> None:
        if self.state == State.READY and now - self._ready_at > _YOUNG_S:
            self.num_useless = 0
        is_broken = self.state == State.STARTING or kind in (FaultKind.CANARY, FaultKind.NODE_LOST)
        died_idle = not has_suspects and not self._has_worked and now - self._ready_at <= _YOUNG_S
        self.num_useless += is_broken or died_idle
        self.retire()

    def note_gone(self, now: float) -> None:
        self._enter(State.FENCED if self.is_spent else State.WAITING)
        backoff_s = (
            0.0
            if self.num_useless <= 1
            else _FIRST_BACKOFF_S * 2 ** min(self.num_useless - 2, RESTART_BUDGET)
        )
        self._start_at = now + (FENCED_S if self.is_spent else backoff_s)

    def _enter(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state
