"""The bound on requests in the server, by count and by bytes.

A request has a reservation from its first byte in to its last byte out, which counts the memory that it
holds. It has a slot only from the end of its upload until the engine is done, so slow callers take none.

Two rules keep a few requests from shutting out the rest. Large requests may fill 7/8 of the memory and small
ones 15/16, which leaves room for the replies under way. And when memory is short, requests that have been
waiting for a slow caller are evicted.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Literal

from ...contract.bounds import MAX_GATEWAY_BYTES
from ...contract.errors import Code, Refusal

Part = Literal[
    "handler",
    "body",
    "downloads",
    "answer",
    "images",
    "jobs",
    "reserve",
    "output",
    "cursors",
    "events",
    "unsent",
]

_HANDLER_BYTES = 2**15  # its task, headers and connection
_SMALL_SHARE = 1 / 256
_SHARE_FOR_LARGE = 7 / 8
_SHARE_FOR_SMALL = 15 / 16
_EVICTABLE_AFTER_S = 2.0


class Admission:
    def __init__(self, count_slots: Callable[[], int], max_bytes: int = MAX_GATEWAY_BYTES) -> None:
        self._count_slots = count_slots
        self.max_bytes = max_bytes
        self.max_request_bytes = int(max_bytes * _SHARE_FOR_LARGE)
        self.holders: set[Reservation] = set()  # of slots
        self.num_bytes = 0
        self.waiting_since: dict[Reservation, float] = {}  # those that wait for a caller, oldest first
        self.is_empty = asyncio.Event()  # set while no request has a reservation
        self.is_empty.set()
        self._num_reservations = 0
        self._num_store_bytes = 0

    @property
    def num_slots(self) -> int:
        return self._count_slots()

    @contextmanager
    def enter(self) -> Iterator["Reservation"]:
        """The reservation ends with the block, unless something has called its `retain`."""
        reservation = Reservation(self)
        reservation.hold("handler", _HANDLER_BYTES)
        self._num_reservations += 1
        self.is_empty.clear()
        try:
            yield reservation
        finally:
            reservation.release()

    def hold_for_store(self, num_bytes: int) -> None:
        """Sets the size of a store that is in memory. It has a bound of its own, so it is never refused."""
        self.num_bytes += num_bytes - self._num_store_bytes
        self._num_store_bytes = num_bytes

    def note_released(self) -> None:
        self._num_reservations -= 1
        if not self._num_reservations:
            self.is_empty.set()

    def require_slot(self) -> None:
        if len(self.holders) >= self.num_slots:
            raise Refusal(
                Code.OVERLOADED,
                f"The server has {self.num_slots} requests running or waiting, which is its limit. "
                "Try again shortly, or start it with a larger --max-queued-requests.",
            )

    def require_room(self, reservation: "Reservation", part: Part, num_more_bytes: int) -> None:
        num_bytes = reservation.num_bytes + num_more_bytes
        if num_bytes > self.max_request_bytes:
            raise Refusal(
                Code.REQUEST_TOO_LARGE,
                f"The request would hold {num_bytes // 2**20} MiB of the server's memory, and the limit is "
                f"{self.max_request_bytes // 2**20} MiB. "
                "Send less, or ask for fewer choices, tokens or logprobs.",
            )
        small = self.max_bytes * _SMALL_SHARE
        if part in ("output", "events", "unsent") and reservation.parts[part] + num_more_bytes <= small:
            limit = self.max_bytes
        else:
            limit = int(self.max_bytes * _SHARE_FOR_SMALL) if num_bytes <= small else self.max_request_bytes
        shortfall = self.num_bytes + num_more_bytes - limit
        if shortfall > 0 and not self._evict(shortfall, reservation):
            raise Refusal(
                Code.OVERLOADED,
                f"Requests hold {self.num_bytes // 2**20} MiB of the server's memory, and this one's "
                f"{num_bytes / 2**20:.1f} MiB would pass the limit of {limit // 2**20} MiB. "
                "Try again shortly.",
            )

    def _evict(self, num_bytes: int, spared: "Reservation") -> bool:
        """Nobody is evicted unless that frees enough."""
        cutoff, evicted = time.monotonic() - _EVICTABLE_AFTER_S, []
        for reservation, since in self.waiting_since.items():
            if num_bytes <= 0 or since > cutoff:
                break
            if reservation is not spared:
                evicted.append(reservation)
                num_bytes -= reservation.num_bytes
        if num_bytes > 0:
            return False
        for reservation in evicted:
            reservation.evict()
        return True


class Reservation:
    def __init__(self, admission: Admission) -> None:
        self.num_bytes = 0
        self.parts: Counter[Part] = Counter()
        self._admission = admission
        self._wait: asyncio.Timeout | None = None
        self._is_evicted = False
        self._is_closed = False
        self._delays_drain = True
        self._num_owners = 1

    def retain(self) -> None:
        """Keeps the reservation until one more `release`, for a reply that may outlive its handler."""
        self._num_owners += 1

    def release(self) -> None:
        self._num_owners -= 1
        if not self._num_owners:
            self._close()
            self.leave_out_of_drain()

    def leave_out_of_drain(self) -> None:
        """A stopping server will not wait for it, as for a reply that the next server can finish."""
        if self._delays_drain:
            self._delays_drain = False
            self._admission.note_released()

    def take_slot(self) -> None:
        self._admission.require_slot()
        self._admission.holders.add(self)

    def release_slot(self) -> None:
        self._admission.holders.discard(self)

    def hold(self, part: Part, num_bytes: int) -> None:
        """Sets the size of one part of the request. Raises Refusal if there is no room for it to grow."""
        growth = num_bytes - self.parts[part]
        if growth > 0:
            self.refuse_if_evicted()
        if self._is_closed:
            return
        if growth > 0:
            self._admission.require_room(self, part, growth)
        self.parts[part] = num_bytes
        self.num_bytes += growth
        self._admission.num_bytes += growth

    @asynccontextmanager
    async def waiting_for_caller(self, timeout_s: float) -> AsyncIterator[asyncio.Timeout]:
        """Raises TimeoutError after `timeout_s`, or sooner if the request is evicted."""
        async with asyncio.timeout(timeout_s) as self._wait:
            self._admission.waiting_since[self] = time.monotonic()
            try:
                yield self._wait
            finally:
                self._wait = None
                self._admission.waiting_since.pop(self, None)

    def evict(self) -> None:
        """Counts its memory as free at once. Its handler ends in the event loop's next pass."""
        self._is_evicted = True
        self._close()
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    def refuse_if_evicted(self) -> None:
        if self._is_evicted:
            message = (
                "The server needed its memory while this request's transfer was slow. Try again shortly."
            )
            raise Refusal(Code.OVERLOADED, message)

    def _close(self) -> None:
        self.release_slot()
        self._admission.waiting_since.pop(self, None)
        self._admission.num_bytes -= self.num_bytes
        self.num_bytes, self._is_closed = 0, True
