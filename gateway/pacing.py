"""Shares the event loop among requests that have much to read or write."""

import asyncio


class LoopPacer:
    """Lets one such request do a slice of its work in each pass of the loop.

    Probes and streams then wait for one slice at most. With `sleep(0)` alone, they would wait for a slice
    of every such request.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def pause(self) -> None:
        async with self._turn:
            await asyncio.sleep(0)
