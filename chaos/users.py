"""The generator of load. Each user sends known cases in turn: streamed, whole, slowly or hanging up."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from .client import Client
from .history import DRILL, History, Manner

_MANNERS: tuple[Manner, ...] = ("stream",) * 6 + ("whole", "whole", "slow", "hang_up")


class Users:
    def __init__(self, history: History, client: Client, num_users: int) -> None:
        self._seed = history.seed
        self._cases = [number for number, case in enumerate(history.cases) if case.name != DRILL]
        self._client = client
        self._turns = [asyncio.Lock() for _ in range(num_users)]  # each is held during its user's request
        self._is_over = False

    async def run(self) -> None:
        await asyncio.gather(*map(self._use, range(len(self._turns))))

    def stop(self) -> None:
        """The requests under way still finish."""
        self._is_over = True

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await asyncio.gather(*map(stack.enter_async_context, self._turns))
            yield

    async def _use(self, lane: int) -> None:
        rng = random.Random(f"user {self._seed} {lane}")
        while not self._is_over:
            # Some prompts are found in the prefix cache, and some are not.
            salt = rng.choice(["", f"{rng.random()}"])
            async with self._turns[lane]:
                await self._client.send(
                    rng.choice(self._cases), "load", rng.choice(_MANNERS), lane, cache_salt=salt
                )
