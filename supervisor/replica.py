"""Runs one replica's engines, one after another, and passes on what they say."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine

from ..contract.errors import StartupError
from ..contract.faults import Fault, FaultKind
from ..contract.messages import Arm, Baseline, Cancel, Load, Ready, Report, Submit
from .hosts.base import Death, EngineHandle, Event, Host
from .processes.launcher import LauncherError


class ReplicaRunner:
    def __init__(
        self,
        index: int,
        host: Host,
        on_event: Callable[[int, Event], None],
        on_stopped: Callable[[int], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`on_error` gets the errors that the server cannot go on from."""
        self.index = index
        self.engine: EngineHandle | None = None
        self.ready: Ready | None = None  # while the engine can take requests
        self.load = Load()
        self._host = host
        self._on_event = on_event
        self._on_stopped = on_stopped
        self._on_error = on_error
        self._num_starts = 0
        self._task: asyncio.Task[None] | None = None

    @property
    def num_restarts(self) -> int:
        return max(0, self._num_starts - 1)

    def start_engine(self, get_baseline: Callable[[], Awaitable[Baseline | None]]) -> None:
        self._num_starts += 1
        self._switch_to(self._run_engine(get_baseline))

    def stop_engine(self) -> None:
        self.ready, self.load = None, Load()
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

    async def _run_engine(self, get_baseline: Callable[[], Awaitable[Baseline | None]]) -> None:
        try:
            self.engine = engine = await self._host.start_engine(await get_baseline())
        except LauncherError as error:
            self._on_event(self.index, Death(Fault(FaultKind.START, str(error))))
            return
        while self._task is asyncio.current_task():
            event = await engine.receive()
            if isinstance(event, Report):
                self.load = event.load
            elif isinstance(event, Ready):
                self.ready = event
            self._on_event(self.index, event)

    async def _reap_engine(self) -> None:
        if self.engine and not await self.engine.stop():
            raise StartupError(
                f"Engine processes {self.engine.pids} will not die; restart this machine or its driver."
            )
        self.engine = None
        self._on_stopped(self.index)
