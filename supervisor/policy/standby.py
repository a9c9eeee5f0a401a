"""When a replica gets a standby: an engine that has started before it is needed, and waits.

A standby holds no request, so its death is not a fault and does not draw on the restart budget.
"""

from enum import StrEnum

_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 60.0


class StandbyState(StrEnum):
    NONE = "none"
    STARTING = "starting"
    READY = "ready"


class Standby:
    def __init__(self) -> None:
        self.state = StandbyState.NONE
        self._has_weights = False
        self._backoff_s = 0.0
        self._started_at = 0.0
        self._start_at = float("-inf")

    @property
    def is_failing(self) -> bool:
        """Several standbys in a row have died, and no other is ready yet."""
        return self._backoff_s > _FIRST_BACKOFF_S and self.state != StandbyState.READY

    @property
    def is_warm(self) -> bool:
        """It can serve as soon as it takes over."""
        return self.state == StandbyState.READY and self._has_weights

    def is_due(self, now: float) -> bool:
        return self.state == StandbyState.NONE and now >= self._start_at

    def start(self, now: float) -> None:
        self.state, self._started_at = StandbyState.STARTING, now

    def become_ready(self, *, has_weights: bool) -> None:
        if self.state == StandbyState.STARTING:  # otherwise it has taken over meanwhile
            self.state, self._has_weights = StandbyState.READY, has_weights

    def note_lost(self, now: float) -> None:
        if self.state == StandbyState.NONE:
            return
        if self.state == StandbyState.READY and now - self._started_at > _LONGEST_BACKOFF_S:
            self._backoff_s = 0.0
        self.state, self._start_at = StandbyState.NONE, now + self._backoff_s
        self._backoff_s = min(max(_FIRST_BACKOFF_S, 2 * self._backoff_s), _LONGEST_BACKOFF_S)

    def give_up_for_engine(self) -> None:
        """An engine starts, so the standby either becomes it or is ended."""
        if self.state == StandbyState.READY:
            self._backoff_s = 0.0
        self.state = StandbyState.NONE
