"""Runs one replica's engines, one after another, and passes on what they say."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine

import structlog

from ..contract.errors import StartupError
from ..contract.faults import Fault, FaultKind
from ..contract.messages import Arm, Baseline, Cancel, Load, Ready, Report, Submit
from .hosts.base import (
    Death,
    EngineHandle,
    Event,
    Host,
    MemoryUse,
    StandbyLost,
    StandbyNews,
    StandbyReady,
    StandbyStarted,
)
from .processes.launcher import LauncherError
from .trust import Trust

log = structlog.get_logger()


class ReplicaRunner:
    def __init__(
        self,
        index: int,
        host: Host,
        on_event: Callable[[int, Event | StandbyNews], None],
        on_stopped: Callable[[int], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`on_error` gets the errors that the server cannot go on from."""
        self.index = index
        self.engine: EngineHandle | None = None
        self.ready: Ready | None = None  # while the engine can take requests
        self.load = Load()
        self.standby_pids: list[int] = []
        self.num_standbys_lost = 0
        self.memory_bytes = 0
        self._first_memory_bytes = 0
        self._host = host
        self._on_event = on_event
        self._on_stopped = on_stopped
        self._on_error = on_error
        self._num_starts = 0
        self._task: asyncio.Task[None] | None = None

    @property
    def num_restarts(self) -> int:
        return max(0, self._num_starts - 1)

    @property
    def keeps_standby(self) -> bool:
        return self._host.keeps_standby

    @property
    def grown_bytes(self) -> int:
        """Since the engine got ready. A cache on a CPU takes memory only as it fills, so it is left out."""
        has_host_cache = (
            self.ready and self.ready.description.startswith("cpu") and not self.ready.is_cache_shared
        )
        cache_bytes = self.ready.cache_bytes if self.ready and has_host_cache else 0
        return self.memory_bytes - self._first_memory_bytes - cache_bytes

    def start_engine(self, get_baseline: Callable[[], Awaitable[Baseline | None]], trust: Trust) -> None:
        self._num_starts += 1
        self._switch_to(self._run_engine(get_baseline, trust))

    def start_standby(self, baseline: Baseline) -> None:
        self._host.start_standby(baseline, self._on_standby_news)

    def stop_engine(self) -> None:
        self.ready, self.load = None, Load()
        self.memory_bytes = self._first_memory_bytes = 0
        self._switch_to(self._reap_engine())

    def send(self, message: Submit | Cancel | Arm) -> None:
        if self.engine and self.ready:
            self.engine.send(message)

    def cancel(self) -> None:
        """No event is passed on after this."""
        if self._task:
            self._task.cancel()

    async def close(self) -> None:
        if self.engine:
            await self.engine.stop()
        await self._host.close()

    def _switch_to(self, work: Coroutine[None, None, None]) -> None:
        # If the caller is the old task, it sees that it was replaced, and returns by itself.
        if self._task is not asyncio.current_task():
            self.cancel()
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._report_error)

    def _report_error(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    def _on_standby_news(self, news: StandbyNews) -> None:
        match news:
            case StandbyStarted(pids):
                self.standby_pids = pids
            case StandbyReady():
                log.info("standby ready", engine=self.index)
            case StandbyLost(Death(fault, last_output)):
                self.standby_pids = []
                self.num_standbys_lost += 1
                log.warning(
                    "standby lost",
                    engine=self.index,
                    kind=fault.kind.value,
                    cause=fault.cause,
                    last_output=last_output,
                )
        self._on_event(self.index, news)

    async def _run_engine(self, get_baseline: Callable[[], Awaitable[Baseline | None]], trust: Trust) -> None:
        try:
            self.engine = engine = await self._host.start_engine(await get_baseline(), trust)
        except LauncherError as error:
            self._on_event(self.index, Death(Fault(FaultKind.START, str(error))))
            return
        finally:
            self.standby_pids = []
        while self._task is asyncio.current_task():
            event = await engine.receive()
            if isinstance(event, Report):
                self.load = event.load
            elif isinstance(event, Ready):
                self.ready = event
            elif isinstance(event, MemoryUse):
                self.memory_bytes = event.num_bytes
                self._first_memory_bytes = self._first_memory_bytes or event.num_bytes
            self._on_event(self.index, event)

    async def _reap_engine(self) -> None:
        if self.engine and not await self.engine.stop():
            raise StartupError(
                f"Engine processes {self.engine.pids} will not die; restart this machine or its driver."
            )
        self.engine = None
        self._on_stopped(self.index)
