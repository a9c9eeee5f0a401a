"""A standby on this machine, from its fork until it takes over or dies."""

import asyncio
from collections.abc import Callable, Coroutine

from ...contract.faults import Fault, FaultKind
from ..processes.launcher import LauncherError
from .base import Death, StandbyLost, StandbyNews, StandbyStarted
from .engine import LocalEngine


class LocalStandby:
    def __init__(
        self, fork: Coroutine[None, None, LocalEngine], on_news: Callable[[StandbyNews], None]
    ) -> None:
        self._on_news = on_news
        self._is_dead = False
        self._forking = asyncio.create_task(fork)
        self._watching = asyncio.create_task(self._watch())

    async def take(self) -> LocalEngine | None:
        """The engine, however far it has got, or None if it has died. No news of its death follows."""
        self._watching.cancel()
        try:
            engine = await self._forking
        except LauncherError:
            return None
        if self._is_dead:
            await engine.stop()
            return None
        return engine

    async def close(self) -> None:
        self._watching.cancel()
        if not self._forking.cancel() and (engine := await self.take()):
            await engine.stop()

    async def _watch(self) -> None:
        try:
            engine = await asyncio.shield(self._forking)
        except LauncherError as error:
            self._on_news(StandbyLost(Death(Fault(FaultKind.START, str(error)))))
            return
        self._on_news(StandbyStarted(engine.pids))
        death = await engine.receive()
        assert isinstance(death, Death), "a standby has no other event before it takes over"
        self._is_dead = True
        await engine.stop()
        self._on_news(StandbyLost(death))
