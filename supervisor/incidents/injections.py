"""Injected faults. They are kept here, and sent to each new engine, so that they hold across restarts."""

from collections.abc import Callable, Sequence

from ...contract.errors import Code, Refusal, shown
from ...contract.faults import Injection
from ...contract.messages import Arm

_MAX_ARMED = 4096


class Injections:
    def __init__(self, senders: Sequence[Callable[[Arm], None]]) -> None:
        """Each of `senders` sends to one replica's engine."""
        self._senders = senders
        # Each injection with the replica that it is for, or with None if it is for all of them.
        self._armed: list[tuple[Injection, int | None]] = []

    def add(self, injection: Injection, replica: int | None) -> None:
        if len(self._armed) >= _MAX_ARMED:
            message = f"{_MAX_ARMED} faults are armed already; DELETE /admin/faults disarms them."
            raise Refusal(Code.INVALID_VALUE, message)
        if injection.request_id and any(armed.request_id == injection.request_id for armed, _ in self._armed):
            message = f"A fault is armed for {shown(injection.request_id)} already; wait until it has fired."
            raise Refusal(Code.INVALID_VALUE, message, "request_id")
        self._armed.append((injection, replica))
        for send in self._senders if replica is None else [self._senders[replica]]:
            send(Arm(injection))

    def arm(self, replica: int) -> None:
        """Send an engine that has no injections all that are for it."""
        for injection, target in self._armed:
            if target in (None, replica):
                self._senders[replica](Arm(injection))

    def note_fired(self, injection: Injection, replica: int) -> None:
        if (injection, replica) in self._armed:
            self._armed.remove((injection, replica))
        if injection.request_id:
            self.drop_for(injection.request_id)

    def drop_for(self, request_id: str) -> None:
        kept = [entry for entry in self._armed if entry[0].request_id != request_id]
        if len(kept) < len(self._armed):
            # An engine can only be told to drop all of its injections, so the others are sent again.
            self.clear()
            self._armed = kept
            for replica in range(len(self._senders)):
                self.arm(replica)

    def clear(self) -> None:
        self._armed.clear()
        for send in self._senders:
            send(Arm(None))

    def of_seeds(self, seeds: set[int]) -> list[Injection]:
        return [injection for injection, _ in self._armed if injection.seed in seeds]
