"""The clock that --queue-timeout is held to."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ...supervisor.supervisor import Supervisor

_MAX_RECOVERING_S = 600.0  # so that endless faults cannot keep a request for ever
_RECHECK_S = 0.25


class QueueClock:
    """One request's waits for its turn, added up. It stands still while the server recovers from a fault."""

    def __init__(self, supervisor: Supervisor, limit_s: float) -> None:
        self.limit_s = limit_s
        self.waited_s = 0.0
        self.recovering_s = 0.0
        self._supervisor = supervisor
        self._last_reading = self._read()

    @asynccontextmanager
    async def running(self, is_down: Callable[[], bool]) -> AsyncIterator[None]:
        """Raises TimeoutError at the limit. `is_down` says that an outage is not worth waiting out."""
        self._last_reading = self._read()
        async with asyncio.timeout(None) as timeout:
            self._check_later(self.limit_s - self.waited_s, timeout, is_down)
            try:
                yield
            finally:
                self._timer.cancel()
                self._advance()

    def _check_later(self, delay_s: float, timeout: asyncio.Timeout, is_down: Callable[[], bool]) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._check, timeout, is_down)

    def _check(self, timeout: asyncio.Timeout, is_down: Callable[[], bool]) -> None:
        self._advance()
        left_s = self.limit_s - self.waited_s
        if left_s <= 0 or self.recovering_s > _MAX_RECOVERING_S or is_down():
            timeout.reschedule(0)
        else:
            self._check_later(max(left_s, _RECHECK_S), timeout, is_down)

    def _read(self) -> tuple[float, float]:
        return time.monotonic(), self._supervisor.recovering_s

    def _advance(self) -> None:
        (then, recovered_then), (now, recovered_now) = self._last_reading, self._read()
        self._last_reading = now, recovered_now
        self.recovering_s += recovered_now - recovered_then
        self.waited_s += (now - then) - (recovered_now - recovered_then)
