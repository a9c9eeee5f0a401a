"""Shares the event loop among requests that have much to read or write."""

import asyncio


class LoopPacer:
    """Lets one of them work in each pass of the loop, so that probes and streams wait for one slice at most.

    With `sleep(0)` alone, every pass would hold a slice of each.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def pause(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)
