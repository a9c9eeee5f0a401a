"""What the routes share, and whether it can serve."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from ..contract.errors import Code, Refusal
from ..contract.model import Capacity, ModelCard
from ..contract.settings import Settings
from ..supervisor.processes.launcher import Launcher
from ..supervisor.supervisor import Supervisor
from .monitoring.metrics import Metrics
from .pacing import LoopPacer
from .requests.admission import Admission
from .requests.fetch import ImageFetcher
from .requests.guard_pool import GuardPool
from .requests.queueing import QueueClock

State = Literal["starting", "ready", "recovering", "unavailable", "draining"]

_MIN_RESTART_ALLOWANCE_S = 5.0
_STARTS_PER_ALLOWANCE = 2  # the old engine has to be reaped too, and starts vary


class Service:
    card: ModelCard  # once it has opened

    def __init__(self, settings: Settings, launcher: Launcher, supervisor: Supervisor) -> None:
        self.settings = settings
        self.launcher = launcher
        self.supervisor = supervisor
        self.guards = GuardPool(launcher)
        self.fetcher = ImageFetcher(settings.allowed_media_domains)
        self.admission = Admission(self._count_slots)
        self.metrics = Metrics(settings.model_names[0], supervisor, self.admission)
        self.pacer = LoopPacer()
        self.started_at = time.time()
        self._is_open = False
        self._is_draining = False
        self._has_left_start = asyncio.Event()

    @property
    def capacity(self) -> Capacity:
        """The size of each engine's KV cache. It is known once the service is open."""
        assert self.supervisor.capacity is not None
        return self.supervisor.capacity

    @property
    def state(self) -> State:
        if self._is_draining:
            return "draining"
        if not self._is_open:
            return "starting"
        if not (outage_s := self._outage_s):
            return "ready"
        return "recovering" if outage_s < self._restart_allowance_s else "unavailable"

    @property
    def _outage_s(self) -> float:
        return max(self.supervisor.outage_s, self.guards.outage_s)

    @property
    def _restart_allowance_s(self) -> float:
        """An ordinary restart must not take the server out of its load balancer."""
        return max(_MIN_RESTART_ALLOWANCE_S, _STARTS_PER_ALLOWANCE * self.supervisor.start_s)

    def open(self, card: ModelCard) -> None:
        self.card = card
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

    def refuse_if_draining(self) -> None:
        if self._is_draining:
            raise Refusal(Code.ENGINE_UNAVAILABLE, "The server is stopping. Try another, or try again later.")

    async def wait_until_open(self, clock: QueueClock | None = None) -> None:
        if not self._is_open:
            async with self.queueing("an engine", clock):
                await self._has_left_start.wait()
            self.refuse_if_draining()

    def queue_clock(self) -> QueueClock:
        return QueueClock(self.supervisor, self.settings.queue_timeout)

    @asynccontextmanager
    async def queueing(self, awaited: str, clock: QueueClock | None = None) -> AsyncIterator[None]:
        """Bounds a wait for a turn. Waits that share a clock share the --queue-timeout."""
        clock = clock or self.queue_clock()
        try:
            async with clock.running(self._is_down_for_good):
                yield
        except TimeoutError:
            raise self._lateness(awaited, clock) from None

    def _count_slots(self) -> int:
        """How many requests may be running or waiting. None can run before the service is open."""
        per_replica = (self.capacity.limits or self.card.limits).max_num_seqs if self._is_open else 0
        return self.settings.max_queued_requests + per_replica * self.settings.data_parallel_size

    def _is_down_for_good(self) -> bool:
        return self._is_open and self._outage_s > self._restart_allowance_s + self.settings.queue_timeout

    def _lateness(self, awaited: str, clock: QueueClock) -> Refusal:
        total_s = clock.waited_s + clock.recovering_s
        waited = (
            f"The request waited {total_s:.1f} s for {awaited}, and --queue-timeout is {clock.limit_s:g}."
        )
        if clock.recovering_s:
            waited += f" Recovery from engine faults took {clock.recovering_s:.1f} s of that."
        if self.state != "ready":
            return Refusal(Code.ENGINE_UNAVAILABLE, f"{waited} The server is {self.state}; try again later.")
        if clock.recovering_s > clock.waited_s:
            return Refusal(Code.ENGINE_UNAVAILABLE, f"{waited} Try again later.")
        return Refusal(Code.OVERLOADED, f"{waited} Other requests were ahead of it; try again shortly.")
