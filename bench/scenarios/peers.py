"""Several loads on one start of each server, since starting vLLM takes longer than measuring it."""

import asyncio
from collections.abc import Sequence
from functools import partial

from ..client import stream
from ..contenders import for_text
from ..figures import INTER_TOKEN_P99, RATE, Figures, Ratio, Reply, load_figures
from ..options import LLAMA_CPP, LOADS, SELFRIGHT, TRANSFORMERS, URL, VLLM, Options
from ..prompts import Prompts
from ..servers import Launch, Server
from .base import Scenario, Trial
from .throughput import load, story

_ARRIVALS = "arrivals"
_EVENTS_BETWEEN_ARRIVALS = 3


async def _arrive_in_turn(options: Options, num_users: int, server: Server, prompts: Prompts) -> Figures:
    """A user arrives once the last has had a few tokens, so every prompt meets running streams."""
    replies = [Reply() for _ in range(min(num_users, options.max_users))]
    async with asyncio.TaskGroup() as group:
        for reply in replies:
            streaming = group.create_task(stream(server, story(options, prompts), reply))
            while len(reply.arrivals_s) < _EVENTS_BETWEEN_ARRIVALS and not streaming.done():
                await asyncio.wait([streaming], timeout=0.02)
    return load_figures(replies)


def _trials(options: Options) -> Sequence[Trial]:
    most_users = max(LOADS[name].num_users for name in options.loads)
    launches: dict[tuple[str, ...], Launch] = {}
    trials = []
    for name in options.loads:
        num_users, num_tokens = LOADS[name]
        measure = load(options, num_users, partial(story, num_tokens=num_tokens))
        if name == _ARRIVALS:
            measure = partial(_arrive_in_turn, options, num_users)
        length = num_tokens + 92 + options.output_tokens
        for group, variant, launch in for_text(options, num_users, length, most_users):
            shared = launches.setdefault(launch.command, launch)
            trials.append(Trial(f"{group}, {name}", variant, shared, measure))
    return trials


SCENARIOS = (
    Scenario(
        "peers",
        "Against every peer: 1 user, 16 users, 4 long prompts, and 16 users arriving in turn.",
        RATE,
        _trials,
        [
            Ratio(INTER_TOKEN_P99 if name == _ARRIVALS else RATE, f"{SELFRIGHT}, {name}", f"{peer}, {name}")
            for name in LOADS
            for peer in (LLAMA_CPP, VLLM, TRANSFORMERS, URL)
        ],
    ),
)
