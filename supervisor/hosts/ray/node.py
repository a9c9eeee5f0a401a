"""The actor of one replica. It runs engines on its node just as the gateway does on one machine.

Its launcher and engines hold lifelines to this process, so they end when Ray ends it.
"""

import asyncio
import contextlib
import os
from importlib.metadata import version
from typing import Any, NoReturn

import msgspec
import structlog

from ....contract.errors import StartupError
from ....contract.sharing import Packed, unpack
from ...processes.launcher import Launcher, LauncherError
from ..base import Death, EngineHandle, StandbyNews
from ..local import LocalHost
from .messages import (
    Failed,
    FromRelay,
    Launch,
    Launched,
    LaunchStandby,
    LoadModel,
    Logged,
    ModelLoaded,
    Stop,
    Stopped,
    ToActor,
)

_HEARTBEAT_S = 0.5
_MAX_UNREAD = 256


class ReplicaActor:
    """The relay keeps one `write` and one `read` in flight, and never more, which keeps both in order."""

    _host: LocalHost  # once the model is loaded

    def __init__(self) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[ToActor | Packed])
        self._unread: asyncio.Queue[FromRelay] = asyncio.Queue(_MAX_UNREAD)
        self._standby_news: list[StandbyNews] = []  # at most three for each standby
        self._running: tuple[EngineHandle, asyncio.Task[None]] | None = None
        structlog.configure([self._log])

    async def write(self, batch: bytes) -> None:
        for message in self._decoder.decode(batch):
            try:
                await self._handle(unpack(message))
            except (StartupError, LauncherError) as error:
                await self._unread.put(Failed(str(error)))

    async def read(self) -> bytes:
        """All that has happened since the last call, which after a short wait may be nothing."""
        batch = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                batch.append(await self._unread.get())
        batch += [self._unread.get_nowait() for _ in range(self._unread.qsize())]
        # The news goes first, since a `Launched` in the batch means that no more of it follows.
        news = self._standby_news.copy()
        self._standby_news.clear()
        return msgspec.msgpack.encode([*news, *batch])

    async def _handle(self, message: ToActor) -> None:
        match message:
            case LoadModel():
                await self._unread.put(await self._load_model(message))
            case Launch(baseline, trust):
                engine = await self._host.start_engine(baseline, trust)
                await self._unread.put(Launched(engine.pids))
                self._running = engine, asyncio.create_task(self._forward_events(engine))
            case LaunchStandby(baseline):
                self._host.start_standby(baseline, self._standby_news.append)
            case Stop():
                await self._unread.put(Stopped(await self._stop()))
            case _ if self._running:
                self._running[0].send(message)

    async def _load_model(self, order: LoadModel) -> ModelLoaded:
        if (own := version("selfright")) != order.version:
            raise StartupError(
                f"it has Selfright {own} and the gateway has {order.version}; install the same on every node."
            )
        # Ray has set this to the CPUs of the whole replica.
        os.environ["OMP_NUM_THREADS"] = str(order.threads_per_rank)
        launcher = Launcher(order.program, order.settings, ("engine",), order.draft_revision)
        card = await launcher.start()
        # Ray shows this process its own GPUs alone, so they count from zero.
        self._host = LocalHost(launcher, order.settings, first_slot=0)
        return ModelLoaded(card.files)

    async def _forward_events(self, engine: EngineHandle) -> None:
        event = None
        while not isinstance(event, Death):
            event = await engine.receive()
            await self._unread.put(event)

    async def _stop(self) -> bool:
        if self._running is None:
            return True
        (engine, forwarding), self._running = self._running, None
        forwarding.cancel()
        return await engine.stop()

    def _log(self, _: Any, level: str, record: structlog.typing.EventDict) -> NoReturn:
        """The node's records go to the gateway's log, where the operator is looking."""
        with contextlib.suppress(asyncio.QueueFull):
            self._unread.put_nowait(Logged(level == "info", record.pop("event"), dict(record)))
        raise structlog.DropEvent
