"""The costliest loads that Selfright's limits allow, while nobody reads its log.

A trial fails if the gateway grows past the bound that it states, or if a liveness probe takes over 250 ms.
"""

import asyncio
import dataclasses
import re
import threading
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

import aiohttp

from ..client import Body, chat
from ..contenders import selfright
from ..figures import BenchError, Figures
from ..options import Options
from ..prompts import Prompts
from ..servers import Server
from .base import Scenario, Trial, if_selfright

_PROBE = "slowest /health/live (ms)"
_MAX_PROBE_MS = 250
_MAX_BODY_BYTES = 128 * 2**20
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_ALL_LOGPROBS = {"logprobs": True, "top_logprobs": 20}

Load = Callable[[Server], Awaitable[Sequence[int]]]  # gives the statuses of its requests


async def _call(server: Server, route: str, body: Body) -> int:
    async with server.http.post(server.url + route, json=server.common_fields | body) as response:
        async for _ in response.content.iter_any():
            pass
        return response.status


async def _biases(server: Server) -> Sequence[int]:
    """1,024 choices, with a bias for every token of the vocabulary."""
    valid, invalid = 0, 2**20
    while invalid - valid > 1:
        middle = (valid + invalid) // 2
        status = await _call(
            server, _COMPLETIONS, {"prompt": "a", "max_tokens": 1, "logit_bias": {middle: 1}}
        )
        valid, invalid = (middle, invalid) if status == 200 else (valid, middle)
    biases = dict.fromkeys(range(invalid), 0.5)
    body = {"prompt": list("abcdefgh"), "n": 128, "max_tokens": 1, "logit_bias": biases}
    return await asyncio.gather(*(_call(server, _COMPLETIONS, body) for _ in range(4)))


async def _long_reply(server: Server) -> Sequence[int]:
    return [await _call(server, _CHAT, chat("Hi", 2000, 1.0) | _ALL_LOGPROBS | {"n": 128})]


async def _unread_replies(server: Server) -> Sequence[int]:
    """Each is several times what a socket buffers."""
    body = server.common_fields | chat("Hi", 250, 1.0) | _ALL_LOGPROBS | {"n": 24}
    responses = await asyncio.gather(*(server.http.post(server.url + _CHAT, json=body) for _ in range(24)))
    await asyncio.sleep(5)
    for response in responses:
        response.close()
    return [response.status for response in responses]


async def _largest_bodies(server: Server) -> Sequence[int]:
    """Three GiB at once. The padding is white space, so those that are let in are answered."""

    async def padded() -> AsyncIterator[bytes]:
        opening, padding = b'{"prompt": "a", "max_tokens": 1}', b" " * 2**18
        yield opening + padding[len(opening) :]
        for _ in range(_MAX_BODY_BYTES // len(padding) - 1):
            yield padding

    async def upload() -> int:
        async with server.http.post(server.url + _COMPLETIONS, data=padded()) as response:
            return response.status

    return await asyncio.gather(*(upload() for _ in range(24)))


async def _log_flood(server: Server) -> Sequence[int]:
    return [await _call(server, "/tokenize", {"prompt": "a"}) for _ in range(2000)]


class _Watcher(threading.Thread):
    """A thread, so that the load's own work on this event loop does not count as the server's delay."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.slowest_ms = 0.0
        self.peak_bytes = 0
        self.is_done = threading.Event()
        self._server = server

    def run(self) -> None:
        assert self._server.process
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not self.is_done.wait(0.02):
            sent_s = time.perf_counter()
            try:
                opener.open(f"{self._server.url}/health/live", timeout=30).close()
            except OSError:
                self.slowest_ms = float("inf")
            self.slowest_ms = max(self.slowest_ms, 1000 * (time.perf_counter() - sent_s))
            self.peak_bytes = max(self.peak_bytes, self._server.process.memory_info().rss)


async def _stated_bound(http: aiohttp.ClientSession, url: str) -> float:
    async with http.get(f"{url}/metrics") as response:
        found = re.search(r"^selfright_gateway_memory_limit_bytes (\S+)", await response.text(), re.MULTILINE)
    if not found:
        raise BenchError("/metrics states no bound on the gateway's memory")
    return float(found[1])


async def _watched(load: Load, server: Server, prompts: Prompts) -> Figures:
    watcher = _Watcher(server)
    watcher.start()
    try:
        statuses = await load(server)
    finally:
        watcher.is_done.set()
        await asyncio.to_thread(watcher.join)
    figures = {
        _PROBE: watcher.slowest_ms,
        "peak gateway RSS (MB)": watcher.peak_bytes / 1e6,
        "served": statuses.count(200),
        "refused": statuses.count(413) + statuses.count(429),
    }
    if 200 not in statuses or not set(statuses) <= {200, 413, 429}:
        raise BenchError(f"the statuses were {sorted(set(statuses))}")
    if watcher.slowest_ms > _MAX_PROBE_MS or watcher.peak_bytes > await _stated_bound(
        server.http, server.url
    ):
        raise BenchError(f"the gateway passed a bound: {figures}")
    return figures


def _trials(options: Options) -> Sequence[Trial]:
    if not options.tiny_model:
        return ()
    launch = selfright(options, options.tiny_model, "--max-num-seqs", "256")
    launch = dataclasses.replace(launch, is_log_unread=True)
    loads = {
        "unread log": _log_flood,  # first, so that the pipe is full for the rest
        "biases": _biases,
        "long reply": _long_reply,
        "unread replies": _unread_replies,
        "largest bodies": _largest_bodies,
    }
    return if_selfright(
        options, *(Trial(name, "", launch, partial(_watched, load)) for name, load in loads.items())
    )


SCENARIOS = (
    Scenario("gateway-memory", "The costliest requests, with a log that nobody reads.", _PROBE, _trials),
)
