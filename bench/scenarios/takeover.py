"""What a crash costs with kept pages and a standby, and what those two cost while nothing crashes."""

import asyncio
import functools
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise

import psutil

from ..client import Body, chat, stream
from ..contenders import selfright
from ..figures import RATE, BenchError, Figures, Ratio, Reply, pause_s
from ..options import Options
from ..prompts import Prompts
from ..servers import Server
from .base import Measure, Scenario, Trial, if_selfright
from .recovery import PAUSE, WITHOUT_TAKEOVER, own_processes, wait_until_whole
from .throughput import load

Crash = Callable[[Server, list[psutil.Process]], Awaitable[None]]

_GAPS = "pause (ordinary gaps)"
_CACHED = "cached share of the prompt"
_LOADS = ((1, 300), (1, 2000), (1, 7000), (8, 1000))  # streams, and the tokens of each one's prompt
_NUM_GAPS_BEFORE_CRASH = 16
_NUM_PREFIX_TOKENS = 2000
_WITH, _WITHOUT = "default", "without"


async def _kill(server: Server, engine: list[psutil.Process]) -> None:
    for process in engine:
        process.kill()


async def _inject(server: Server, engine: list[psutil.Process]) -> None:
    await server.ask("/admin/faults", {"kind": "illegal_address"})


async def _engine_and_restarts(server: Server) -> tuple[list[psutil.Process], int]:
    (engine,) = await wait_until_whole(server, 0)
    return own_processes(server, engine["pids"]), engine["restarts"]


async def _recomputed(server: Server) -> int:
    return int((await server.ask("/status"))["totals"]["recomputed_tokens"])


def _crash_under(make_texts: Callable[[Prompts], list[str]], crash: Crash, num_tokens: int) -> Measure:
    async def measure(server: Server, prompts: Prompts) -> Figures:
        bodies: list[Body] = [{"prompt": text, "temperature": 0} for text in make_texts(prompts)]
        # With their prompts cached the streams begin together, so no prefill stretches the ordinary gap.
        for body in bodies:
            await stream(server, body | {"max_tokens": 1})
        (engine, num_restarts), recomputed = await _engine_and_restarts(server), await _recomputed(server)
        replies, length = [Reply() for _ in bodies], {"max_tokens": num_tokens, "min_tokens": num_tokens}
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(stream(server, body | length, reply))
                for body, reply in zip(bodies, replies, strict=True)
            ]
            while min(len(reply.arrivals_s) for reply in replies) <= _NUM_GAPS_BEFORE_CRASH:
                if (await asyncio.wait(tasks, timeout=0.02))[0]:
                    raise BenchError("a stream ended before the crash; raise --output-tokens")
            crashed_s = time.perf_counter()
            await crash(server, engine)
        await wait_until_whole(server, num_restarts + 1)
        figures = max((crash_figures(reply, crashed_s) for reply in replies), key=lambda each: each[_GAPS])
        return figures | {"tokens computed again": await _recomputed(server) - recomputed}

    return measure


def crash_figures(reply: Reply, crashed_s: float) -> Figures:
    """The ordinary gap is from before the crash, since the next standby's start may slow what follows."""
    gaps_s = [later - sooner for sooner, later in pairwise(reply.arrivals_s)]
    num_before = sum(arrival_s <= crashed_s for arrival_s in reply.arrivals_s) - 1
    ordinary_s = statistics.median(gaps_s[:num_before])
    return {
        _GAPS: pause_s(reply, crashed_s) / ordinary_s,
        PAUSE: 1000 * pause_s(reply, crashed_s),
        "ordinary gap (ms)": 1000 * ordinary_s,
        "whole reply's delay (ms)": 1000 * sum(gap_s - ordinary_s for gap_s in gaps_s[num_before:]),
        "tokens in": reply.num_prompt_tokens,
    }


def _crashes(options: Options) -> Sequence[Trial]:
    launch, trials = selfright(options, options.model, "--enable-fault-injection"), []
    for num_streams, num_tokens in _LOADS:
        # Rounds share their prompts, since computing the longest takes far more time than all the rest.
        make_texts = functools.cache(functools.partial(_passages, num_streams, num_tokens))
        for name, crash in (("kill -9", _kill), ("CUDA fault", _inject)):
            measure = _crash_under(make_texts, crash, options.output_tokens)
            trials.append(Trial(f"{num_streams} x {num_tokens} tokens, {name}", "", launch, measure))
    return if_selfright(options, *trials)


def _passages(count: int, num_tokens: int, prompts: Prompts) -> list[str]:
    return [prompts.passage(num_tokens) for _ in range(count)]


def _ask_across(crash: Crash) -> Measure:
    async def measure(server: Server, prompts: Prompts) -> Figures:
        passage = prompts.passage(_NUM_PREFIX_TOKENS)
        first = await stream(server, chat(f"{passage}\n\nWhat is this about?", 4))
        engine, num_restarts = await _engine_and_restarts(server)
        await crash(server, engine)
        await stream(server, chat(prompts.story_request(50), 2))  # an injected fault waits for a step
        await wait_until_whole(server, num_restarts + 1)
        second = await stream(server, chat(f"{passage}\n\nWhich places appear here?", 4))
        return {
            _CACHED: second.num_cached_tokens / second.num_prompt_tokens,
            "first question (ms)": 1000 * first.first_token_s,
            "second question (ms)": 1000 * second.first_token_s,
            "tokens in": second.num_prompt_tokens,
        }

    return measure


def _prefixes(options: Options) -> Sequence[Trial]:
    launch = selfright(options, options.model, "--enable-fault-injection")
    kill, fault = (_ask_across(crash) for crash in (_kill, _inject))
    return if_selfright(options, Trial("kill -9", "", launch, kill), Trial("CUDA fault", "", launch, fault))


def _with_standbys_use(measure_load: Measure) -> Measure:
    async def measure(server: Server, prompts: Prompts) -> Figures:
        engines = await wait_until_whole(server, 0)
        pids = [pid for engine in engines if engine["standby"] for pid in engine["standby"]["pids"]]
        standbys = own_processes(server, pids)
        before_s = _cpu_s(standbys)
        figures = await measure_load(server, prompts)
        return figures | {
            "standby's own memory (MB)": sum(each.memory_full_info().uss for each in standbys) / 1e6,
            "standby's processor time (ms)": 1000 * (_cpu_s(standbys) - before_s),
        }

    return measure


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _story(options: Options, prompts: Prompts) -> Body:
    return chat(prompts.story_request(100), options.output_tokens, options.temperature)


def _costs(options: Options) -> Sequence[Trial]:
    launches = {
        _WITH: selfright(options, options.model),
        _WITHOUT: selfright(options, options.model, *WITHOUT_TAKEOVER),
    }
    trials = (
        Trial(f"{name}, {count} at once", "", launch, _with_standbys_use(load(options, count, _story)))
        for count in (1, 16)
        for name, launch in launches.items()
    )
    return if_selfright(options, *trials)


SCENARIOS = (
    Scenario("kill-text", "A crash under streams of several lengths: the longest pause.", _GAPS, _crashes),
    Scenario("kill-prefix", "Two questions about one 2,000-token text, a crash apart.", _CACHED, _prefixes),
    Scenario(
        "takeover-cost",
        "No faults, with kept pages and a standby and without.",
        RATE,
        _costs,
        [Ratio(RATE, f"{_WITH}, {count} at once", f"{_WITHOUT}, {count} at once") for count in (1, 16)],
    ),
)
