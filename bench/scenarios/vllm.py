"""vLLM as Selfright's engine, against vLLM's own server with the same flags and environment."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..client import Body, chat, stream
from ..contenders import with_vllm
from ..figures import RATE, Figures, Ratio
from ..options import SELFRIGHT_VLLM, VLLM, Options
from ..prompts import Prompts
from ..servers import Launch, Server, running
from .base import Scenario, Trial
from .recovery import PAUSE, kill_during
from .throughput import load

_NUM_USERS = 16
_PROMPT_TOKENS = 300
_GREEDY, _SAMPLED = "greedy", "default sampling"


def _story(sampling: str, options: Options, prompts: Prompts) -> Body:
    body = chat(prompts.story_request(100), options.output_tokens)
    if sampling == _SAMPLED:
        del body["temperature"]
    return body


def _throughput(options: Options) -> Sequence[Trial]:
    contenders = with_vllm(options, _NUM_USERS)
    return [
        Trial(f"{group}, {sampling}", "", launch, load(options, _NUM_USERS, partial(_story, sampling)))
        for sampling in (_GREEDY, _SAMPLED)
        for group, _, launch in contenders
    ]


async def _start_again(options: Options, launch: Launch, first: Server, prompts: Prompts) -> Figures:
    """From the command to a first token. The first start, which is not timed, has filled vLLM's caches."""
    assert first.process
    with suppress(ProcessLookupError):
        os.killpg(first.process.pid, signal.SIGKILL)
    started_s = time.perf_counter()
    async with running(launch, options.out / "vllm-started-again.log", options.timeout_s) as server:
        reply = await stream(server, chat(prompts.story_request(_PROMPT_TOKENS), 8))
    return {PAUSE: 1000 * (reply.sent_s + reply.first_token_s - started_s)}


def _recovery(options: Options) -> Sequence[Trial]:
    killing = kill_during(lambda prompts: chat(prompts.story_request(_PROMPT_TOKENS), options.output_tokens))
    return [
        Trial(group, "", launch, partial(_start_again, options, launch) if group == VLLM else killing)
        for group, _, launch in with_vllm(options, _NUM_USERS)
    ]


SCENARIOS = (
    Scenario(
        "vllm-16",
        "16 users, greedy and with default sampling, through Selfright and through vLLM's server.",
        RATE,
        _throughput,
        [Ratio(RATE, f"{SELFRIGHT_VLLM}, {each}", f"{VLLM}, {each}") for each in (_GREEDY, _SAMPLED)],
    ),
    Scenario(
        "vllm-kill",
        "A stream's pause when vLLM is killed under Selfright, against a new start of vLLM's server.",
        PAUSE,
        _recovery,
        [Ratio(PAUSE, SELFRIGHT_VLLM, VLLM)],
    ),
)
