"""Watches a guard worker while it works: how much processor time it takes, and whether it is stuck."""

import asyncio
from collections.abc import Callable
from typing import Any

from ...supervisor.processes.child import Child
from ...supervisor.processes.watchdog import Activity, sample_activity

_SAMPLE_S = 0.05  # most checks are over before the first sample
_STALL_S = 3.0


class WorkerStuck(Exception):
    """The worker was stopped by a signal, or waits for something that does not come."""

    def __init__(self, is_stopped: bool) -> None:
        self.is_stopped = is_stopped


class WorkerMonitor:
    def __init__(self, worker: Child) -> None:
        self.cpu_s = 0.0  # since the first sample
        self._worker = worker
        self._last: Activity | None = None
        self._stalled_s = 0.0

    async def receive(self, on_size: Callable[[int], None]) -> Any:
        """The worker's next message, or None after a short wait. Raises WorkerStuck or EOFError."""
        try:
            async with asyncio.timeout(_SAMPLE_S):
                return await self._worker.channel.receive(on_size)
        except TimeoutError:
            self._sample()
            return None

    def _sample(self) -> None:
        now = sample_activity([self._worker.pid])
        used_s, self._last = max(0, now.cpu_s - (self._last or now).cpu_s), now
        self.cpu_s += used_s
        # Counted in samples, not by the clock, so that a delay in the gateway is not blamed on the worker.
        self._stalled_s = 0 if used_s or now.wants_cpu else self._stalled_s + _SAMPLE_S
        if now.is_stopped or self._stalled_s > _STALL_S:
            raise WorkerStuck(now.is_stopped)
