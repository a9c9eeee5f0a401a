"""What Selfright's gateway costs. With a tiny model, the engine is next to nothing beside it."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import aiohttp

from ..client import Body, chat, run_users, stream
from ..contenders import selfright
from ..figures import RATE, BenchError, Figures, Reply, duration_s, percentile
from ..options import SELFRIGHT, Options
from ..prompts import Prompts
from ..servers import Server
from .base import Scenario, Trial, if_selfright

_TOKENIZE = "/tokenize median (ms)"
_STREAMS = "streams open at once"
_CEILING = "tokens per gateway CPU second"
_GATEWAY_MEMORY = "gateway RSS (MB)"
_REFUSAL = "slowest 429 (ms)"
_NUM_SHORT_REQUESTS = 200
_OVERLOAD_CAPACITY = 100


async def _latencies_ms(server: Server, route: str, bodies: Sequence[Body | None]) -> list[float]:
    latencies_ms = []
    for body in bodies:
        started_s = time.perf_counter()
        await server.ask(route, body)
        latencies_ms.append(1000 * (time.perf_counter() - started_s))
    return latencies_ms


def _gateway_memory_mb(server: Server) -> float:
    assert server.process
    return server.process.memory_info().rss / 1e6


def _gateway_cpu_s(server: Server) -> float:
    assert server.process
    times = server.process.cpu_times()
    return times.user + times.system


async def _overhead(options: Options, server: Server, prompts: Prompts) -> Figures:
    def short_chats() -> list[Body]:
        return [server.common_fields | chat(prompts.passage(20), 1) for _ in range(_NUM_SHORT_REQUESTS)]

    # /tokenize passes the gateway and a guard worker, but not the engine.
    bodies = [{"model": body["model"], "messages": body["messages"]} for body in short_chats()]
    tokenize_ms = await _latencies_ms(server, "/tokenize", bodies)
    complete_ms = await _latencies_ms(server, "/v1/chat/completions", short_chats())
    return {
        _TOKENIZE: statistics.median(tokenize_ms),
        "/tokenize p99 (ms)": percentile(tokenize_ms, 99),
        "one-token completion median (ms)": statistics.median(complete_ms),
        _GATEWAY_MEMORY: _gateway_memory_mb(server),
    }


async def _open_streams(options: Options, server: Server, prompts: Prompts) -> Figures:
    """Open streams too long to end meanwhile, look at the gateway once all have text, and drop them."""
    replies = [Reply() for _ in range(min(1000, options.max_users))]
    started_s = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        # Sampled, since a greedy model with random weights may repeat a token that has no text.
        bodies = [chat(prompts.passage(4), 1024, temperature=1.0) for _ in replies]
        streams = [group.create_task(stream(server, *pair)) for pair in zip(bodies, replies, strict=True)]
        while not all(reply.arrivals_s or reply.ended_s for reply in replies):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        figures = {
            _STREAMS: sum(not reply.ended_s for reply in replies),
            "until all had text (s)": time.perf_counter() - started_s,
            _GATEWAY_MEMORY: _gateway_memory_mb(server),
        }
        figures["/status median (ms)"] = statistics.median(await _latencies_ms(server, "/status", [None] * 9))
        for task in streams:
            task.cancel()
    return figures


async def _overload(options: Options, server: Server, prompts: Prompts) -> Figures:
    """Those that are let in hold their places until every request has had its answer."""
    answers: list[aiohttp.ClientResponse] = []
    refusals_ms: list[float] = []
    num_requests = 10 * _OVERLOAD_CAPACITY

    async def call(body: Body) -> None:
        sent_s = time.perf_counter()
        answers.append(answer := await server.http.post(f"{server.url}/v1/chat/completions", json=body))
        if answer.status == 429:
            refusals_ms.append(1000 * (time.perf_counter() - sent_s))

    common = server.common_fields | {"stream": True}
    await asyncio.gather(*(call(common | chat(prompts.passage(20), 1024, 1.0)) for _ in range(num_requests)))
    figures = {"served": sum(answer.ok for answer in answers), _GATEWAY_MEMORY: _gateway_memory_mb(server)}
    for answer in answers:
        answer.close()
    if not refusals_ms:
        raise BenchError("no request was refused")
    return {_REFUSAL: max(refusals_ms), "refused": len(refusals_ms), **figures}


async def _ceiling(options: Options, server: Server, prompts: Prompts) -> Figures:
    num_users = min(64, options.max_users)
    num_requests = num_users * options.requests_per_user
    bodies = [chat(prompts.passage(20), 256, temperature=1.0) for _ in range(num_requests)]
    before_s = _gateway_cpu_s(server)
    replies = await run_users(server, bodies, num_users)
    cpu_s = _gateway_cpu_s(server) - before_s
    if not cpu_s:
        raise BenchError("the gateway used too little CPU time to measure; raise --requests-per-user")
    num_tokens = sum(reply.num_output_tokens for reply in replies)
    return {
        _CEILING: num_tokens / cpu_s,
        RATE: num_tokens / duration_s(replies),
        "tokens an event": num_tokens / max(1, sum(len(reply.arrivals_s) for reply in replies)),
    }


def _on_tiny_model(
    measure: Callable[[Options, Server, Prompts], Awaitable[Figures]], *flags: str
) -> Callable[[Options], Sequence[Trial]]:
    def trials(options: Options) -> Sequence[Trial]:
        if not options.tiny_model:
            return ()
        launch = selfright(options, options.tiny_model, *flags)
        return if_selfright(options, Trial(SELFRIGHT, "", launch, partial(measure, options)))

    return trials


SCENARIOS = (
    Scenario("gateway-overhead", "Short requests, one at a time.", _TOKENIZE, _on_tiny_model(_overhead)),
    Scenario(
        "open-streams",
        "1,000 streams that all receive tokens at once.",
        _STREAMS,
        _on_tiny_model(_open_streams, "--max-num-seqs", "1000", "--max-num-batched-tokens", "4096"),
    ),
    Scenario(
        "overload",
        "Ten times as many requests as the server has places for, all at once.",
        _REFUSAL,
        _on_tiny_model(
            _overload, "--max-num-seqs", "50", "--max-queued-requests", str(_OVERLOAD_CAPACITY - 50)
        ),
    ),
    Scenario(
        "gateway-ceiling",
        "64 streams. The gateway has one core, so its tokens per CPU second are the most it can carry.",
        _CEILING,
        _on_tiny_model(_ceiling),
    ),
)
