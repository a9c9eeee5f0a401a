"""Injected faults, kept here so that they hold across restarts."""

from ...contract.errors import Code, Refusal, shown
from ...contract.faults import Injection

_MAX_ARMED = 4096


class Injections:
    def __init__(self) -> None:
        # Each with the replica that it is for; one that names a seed or a request is for all of them.
        self._armed: list[tuple[Injection, int | None]] = []

    def add(self, injection: Injection, replica: int | None) -> None:
        if len(self._armed) >= _MAX_ARMED:
            message = f"{_MAX_ARMED} faults are armed already; DELETE /admin/faults disarms them."
            raise Refusal(Code.INVALID_VALUE, message)
        if injection.request_id and any(armed.request_id == injection.request_id for armed, _ in self._armed):
            message = f"A fault is armed for {shown(injection.request_id)} already; wait until it has fired."
            raise Refusal(Code.INVALID_VALUE, message, "request_id")
        self._armed.append((injection, replica))

    def note_fired(self, injection: Injection, replica: int) -> None:
        if (injection, replica) in self._armed:
            self._armed.remove((injection, replica))

    def drop_for(self, request_id: str) -> bool:
        """Returns whether there was a fault for this request."""
        num_armed = len(self._armed)
        self._armed = [entry for entry in self._armed if entry[0].request_id != request_id]
        return len(self._armed) < num_armed

    def clear(self) -> None:
        self._armed.clear()

    def of_seeds(self, seeds: set[int]) -> list[Injection]:
        return [injection for injection, _ in self._armed if injection.seed in seeds]

    def armed_on(self, replica: int) -> list[Injection]:
        return [injection for injection, target in self._armed if target in (None, replica)]
