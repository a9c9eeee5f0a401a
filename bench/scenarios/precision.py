"""What bfloat16 costs in accuracy, and whether a kill changes its replies."""

import asyncio
import math
import statistics
from collections.abc import Sequence
from pydoc_data.topics import topics

from ..client import chat, stream
from ..contenders import selfright
from ..figures import Figures, Ratio, Reply
from ..options import Options
from ..prompts import Prompts
from ..servers import Server
from .base import Scenario, Trial, if_selfright
from .recovery import kill_busy_engine, wait_until_whole

_PERPLEXITY, _UNCHANGED = "perplexity", "replies unchanged"
_NUM_PASSAGES, _PASSAGE_CHARACTERS = 8, 4000
_NUM_REPLIES = 32


async def _perplexity(server: Server, _: Prompts) -> Figures:
    """On Python's language reference, which is prose that every installation has."""
    passages = [text[:_PASSAGE_CHARACTERS] for text in topics.values() if len(text) >= _PASSAGE_CHARACTERS]
    body = {"prompt": passages[:_NUM_PASSAGES], "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = (await server.ask("/v1/completions", body))["choices"]
    logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"][1:]]
    return {_PERPLEXITY: math.exp(-statistics.fmean(logprobs)), "tokens scored": len(logprobs)}


def _perplexities(options: Options) -> Sequence[Trial]:
    return if_selfright(
        options,
        *(
            Trial(dtype, "", selfright(options, options.model, "--dtype", dtype), _perplexity)
            for dtype in ("bfloat16", "float32")
        ),
    )


def _kills(options: Options) -> Sequence[Trial]:
    async def measure(server: Server, prompts: Prompts) -> Figures:
        bodies = [
            chat(prompts.story_request(100), options.output_tokens, 0.8) | {"seed": seed}
            for seed in range(_NUM_REPLIES)
        ]
        num_restarts = sum(engine["restarts"] for engine in await wait_until_whole(server, 0))
        undisturbed = await asyncio.gather(*(stream(server, body) for body in bodies))
        replies = [Reply() for _ in bodies]
        streaming = asyncio.gather(*(stream(server, *pair) for pair in zip(bodies, replies, strict=True)))
        while not all(reply.arrivals_s for reply in replies) and not streaming.done():
            await asyncio.wait([streaming], timeout=0.02)
        killed_s = await kill_busy_engine(server)
        await streaming
        await wait_until_whole(server, num_restarts + 1)
        return {
            _UNCHANGED: sum(one.text == other.text for one, other in zip(undisturbed, replies, strict=True)),
            "replies interrupted": sum(reply.ended_s > killed_s for reply in replies),
        }

    recomputing = selfright(options, options.model, "--no-keep-pages", "--no-enable-prefix-caching")
    return if_selfright(
        options,
        Trial("default flags", "", selfright(options, options.model), measure),
        Trial("everything recomputed", "", recomputing, measure),
    )


SCENARIOS = (
    Scenario(
        "perplexity",
        "Perplexity in bfloat16, against float32.",
        _PERPLEXITY,
        _perplexities,
        [Ratio(_PERPLEXITY, "bfloat16", "float32")],
    ),
    Scenario("exact", "32 sampled replies across a kill, against undisturbed ones.", _UNCHANGED, _kills),
)
