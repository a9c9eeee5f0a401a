"""Injected faults, kept here so that they hold across restarts."""

from ..contract.errors import Code, Refusal
from ..contract.faults import Injection

_MAX_ARMED = 4096


class Injections:
    def __init__(self) -> None:
        # Each with the replica that it is for; one with a seed is for all of them.
        self._armed: list[tuple[Injection, int | None]] = []

    def add(self, injection: Injection, replica: int | None) -> None:
        if len(self._armed) >= _MAX_ARMED:
            message = f"{_MAX_ARMED} faults are armed already; DELETE /admin/faults disarms them."
            raise Refusal(Code.INVALID_VALUE, message)
        self._armed.append((injection, replica))

    def note_fired(self, injection: Injection, replica: int) -> None:
        if (injection, replica) in self._armed:
            self._armed.remove((injection, replica))

    def clear(self) -> None:
        self._armed.clear()

    def of_seeds(self, seeds: set[int]) -> list[Injection]:
        return [injection for injection, _ in self._armed if injection.seed in seeds]

    def armed_on(self, replica: int) -> list[Injection]:
        return [injection for injection, target in self._armed if target in (None, replica)]
