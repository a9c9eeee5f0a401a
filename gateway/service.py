"""What the routes share, and whether it can serve."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from ..contract.errors import Code, Refusal
from ..contract.model import ModelCard
from ..contract.settings import Settings
from ..supervisor.launcher import Launcher
from ..supervisor.supervisor import Supervisor
from .admission import Admission
from .fetch import ImageFetcher
from .guard_pool import GuardPool
from .metrics import Metrics

State = Literal["starting", "ready", "recovering", "unavailable", "draining"]

_QUICK_RECOVERY_S = 5.0


class Service:
    card: ModelCard  # once it has opened

    def __init__(self, settings: Settings, launcher: Launcher, supervisor: Supervisor) -> None:
        self.settings = settings
        self.launcher = launcher
        self.supervisor = supervisor
        self.guards = GuardPool(launcher)
        self.fetcher = ImageFetcher(settings.allowed_media_domains)
        self.admission = Admission(settings.max_queued_requests)
        self.metrics = Metrics(settings.model_names[0], supervisor, self.admission)
        self.started_at = time.time()
        self._is_open = False
        self._is_draining = False
        self._has_left_start = asyncio.Event()

    @property
    def state(self) -> State:
        if self._is_draining:
            return "draining"
        if not self._is_open:
            return "starting"
        outage_s = max(self.supervisor.outage_s, self.guards.outage_s)
        return "ready" if not outage_s else "recovering" if outage_s < _QUICK_RECOVERY_S else "unavailable"

    def open(self, card: ModelCard) -> None:
        self.card = card
        self.admission.num_slots += card.limits.max_num_seqs * self.settings.data_parallel_size
        self._is_open = True
        self._has_left_start.set()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and wait for those that are here."""
        self._is_draining = True
        self._has_left_start.set()
        await asyncio.wait([task := asyncio.create_task(self.admission.is_empty.wait())], timeout=timeout_s)
        task.cancel()

    async def close(self) -> None:
        self.guards.close()
        await self.fetcher.close()

    async def wait_until_open(self) -> None:
        await self._has_left_start.wait()
        if self._is_draining:
            raise Refusal(Code.ENGINE_UNAVAILABLE, "The server is stopping. Try another, or try again later.")

    @asynccontextmanager
    async def queueing(self, since: float) -> AsyncIterator[None]:
        """Bounds a wait for a turn."""
        limit_s = self.settings.queue_timeout
        try:
            async with asyncio.timeout(since + limit_s - time.monotonic()):
                yield
        except TimeoutError:
            waited = f"The request waited {limit_s:g} s, which is the --queue-timeout,"
            if self.state == "ready":
                raise Refusal(Code.OVERLOADED, f"{waited} behind others. Try again shortly.") from None
            message = f"{waited} for an engine; the server is {self.state}. Try again later."
            raise Refusal(Code.ENGINE_UNAVAILABLE, message) from None
