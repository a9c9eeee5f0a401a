"""The memory in which a replica's engines keep their KV cache for the next one: a file for each rank.

The files have no name, and only this process holds them open. So they are gone once it is, however it ends.
Engines size and fill them, and this process never reads them.
"""

import asyncio
import os
import resource

import structlog

from ...contract.files import memory_file
from ...contract.resources import usable_memory_bytes
from ...contract.settings import Settings
from ..processes.held_files import can_share_descriptors

log = structlog.get_logger()


class KeptFiles:
    def __init__(self, settings: Settings) -> None:
        is_on = settings.keeps_pages
        if is_on and (cause := _obstacle()):
            is_on = False
            log.warning("pages are not kept", cause=cause)
        self._descriptors = [memory_file("kept pages") for _ in range(settings.num_ranks if is_on else 0)]
        for descriptor in self._descriptors:
            os.fchmod(descriptor, 0o600)

    def path(self, rank: int) -> str | None:
        return f"/proc/{os.getpid()}/fd/{self._descriptors[rank]}" if self._descriptors else None

    async def clear(self) -> None:
        """No engine may be using them."""
        for descriptor in self._descriptors:
            await asyncio.to_thread(os.ftruncate, descriptor, 0)  # freeing gigabytes takes a while

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _obstacle() -> str | None:
    if not can_share_descriptors():
        return f"engines may not read /proc/{os.getpid()}/fd"
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # it holds for a file in memory too
    if limit != resource.RLIM_INFINITY and limit < usable_memory_bytes():
        return f"ulimit -f allows a file only {limit} bytes, and the cache may be larger"
    return None
