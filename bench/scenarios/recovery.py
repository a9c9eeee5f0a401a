"""How long a lone stream pauses when its engine is killed, beside how long its first token took."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import psutil

from ..client import Body, chat, stream
from ..contenders import selfright
from ..figures import FIRST_TOKEN, BenchError, Figures, Ratio, Reply, pause_s
from ..options import SELFRIGHT, Options
from ..prompts import Prompts
from ..servers import Server
from .base import Measure, Scenario, Trial, if_selfright

PAUSE = "pause (ms)"
WITHOUT_TAKEOVER = ("--no-standby", "--no-keep-pages")
_NUM_EVENTS_BEFORE_KILL = 4
_SETTLE_TIMEOUT_S = 120


async def _engines(server: Server) -> list[dict[str, Any]]:
    return list((await server.ask("/status"))["engines"])


async def wait_until_whole(server: Server, num_restarts: int) -> list[dict[str, Any]]:
    """Health is 200 as soon as one replica serves, but a fair round needs them all, and their standbys."""
    deadline_s = time.monotonic() + _SETTLE_TIMEOUT_S
    while True:
        engines = await _engines(server)
        states = [each["state"] for engine in engines for each in (engine, engine["standby"]) if each]
        if set(states) == {"ready"} and sum(engine["restarts"] for engine in engines) >= num_restarts:
            return engines
        if time.monotonic() > deadline_s:
            raise BenchError(f"after {_SETTLE_TIMEOUT_S} s the engines are {states}, or none has restarted")
        await asyncio.sleep(0.1)


def own_processes(server: Server, pids: list[int]) -> list[psutil.Process]:
    """Only our own descendants: a pid from a report could be anyone's."""
    return [process for process in server.processes() if process.pid in pids]


async def kill_busy_engine(server: Server) -> float:
    pids = [pid for engine in await _engines(server) if engine["num_requests"] for pid in engine["pids"]]
    victims = own_processes(server, pids)
    if not victims:
        raise BenchError("no local engine was busy at the time of the kill; raise --output-tokens")
    for victim in victims:
        victim.kill()
    return time.perf_counter()


def kill_during(make_body: Callable[[Prompts], Body]) -> Measure:
    async def measure(server: Server, prompts: Prompts) -> Figures:
        num_restarts = sum(engine["restarts"] for engine in await wait_until_whole(server, 0))
        body, reply = make_body(prompts), Reply()
        async with asyncio.TaskGroup() as group:
            streaming = group.create_task(stream(server, body, reply))
            while len(reply.arrivals_s) < _NUM_EVENTS_BEFORE_KILL and not streaming.done():
                await asyncio.wait([streaming], timeout=0.02)
            killed_s = await kill_busy_engine(server)
        if reply.num_output_tokens != body["max_tokens"]:
            raise BenchError(f"the stream had {reply.num_output_tokens} of its {body['max_tokens']} tokens")
        await wait_until_whole(server, num_restarts + 1)
        return {
            PAUSE: 1000 * pause_s(reply, killed_s),
            FIRST_TOKEN: 1000 * reply.first_token_s,
            "pause / first token": pause_s(reply, killed_s) / reply.first_token_s,
            "tokens in": reply.num_prompt_tokens,
        }

    return measure


def _text_trial(options: Options, group: str, *flags: str) -> Trial:
    measure = kill_during(lambda prompts: chat(prompts.story_request(300), options.output_tokens))
    return Trial(group, "", selfright(options, options.model, *WITHOUT_TAKEOVER, *flags), measure)


def _replicas(options: Options) -> Sequence[Trial]:
    two = _text_trial(options, "2 replicas", "--data-parallel-size", "2")
    whole = _text_trial(options, "1 on all cores")
    # Replicas divide the cores, and half the cores replay at half the speed.
    command = ("env", f"OMP_NUM_THREADS={max(1, options.threads // 2)}", *whole.launch.command)
    alone = Trial("1 replica", "", replace(whole.launch, command=command), whole.measure)
    return if_selfright(options, two, alone, whole)


def _image(options: Options) -> Sequence[Trial]:
    def make_body(prompts: Prompts) -> Body:
        # SmolVLM cuts a 4:3 picture into 12 tiles and an overview.
        content = [prompts.picture(1024, 768), {"type": "text", "text": "Describe this picture at length."}]
        return chat(content, options.output_tokens)

    launch = selfright(options, options.vision_model)
    return if_selfright(options, Trial(SELFRIGHT, "", launch, kill_during(make_body)))


SCENARIOS = (
    Scenario("kill-image", "SIGKILL under a lone stream with a 13-tile image.", PAUSE, _image),
    Scenario(
        "kill-replica",
        "SIGKILL with no standby or kept pages, with a second replica to move to and without.",
        PAUSE,
        _replicas,
        [Ratio(PAUSE, "2 replicas", lone) for lone in ("1 replica", "1 on all cores")],
    ),
)
