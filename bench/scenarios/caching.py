"""A second question about something that the server has just read."""

from collections.abc import Sequence

from ..client import Body, chat, stream
from ..contenders import for_images, for_text
from ..figures import Figures
from ..options import Options
from ..prompts import Prompts
from ..servers import Server
from .base import Scenario, Trial

_SECOND_OVER_FIRST = "first-token time, second / first question"
_QUESTIONS = ("What is this about?", "Which colours or places appear here?")
_NUM_PREFIX_TOKENS = 1000
_NUM_OUTPUT_TOKENS = 4


async def _ask_both(server: Server, bodies: list[Body]) -> Figures:
    first, second = [await stream(server, body) for body in bodies]
    return {
        _SECOND_OVER_FIRST: second.first_token_s / first.first_token_s,
        "first question (ms)": 1000 * first.first_token_s,
        "second question (ms)": 1000 * second.first_token_s,
        "tokens in": second.num_prompt_tokens,
        "cached tokens": second.num_cached_tokens,
    }


async def _same_prefix(server: Server, prompts: Prompts) -> Figures:
    passage = prompts.passage(_NUM_PREFIX_TOKENS)
    return await _ask_both(server, [chat(f"{passage}\n\n{text}", _NUM_OUTPUT_TOKENS) for text in _QUESTIONS])


async def _same_image(server: Server, prompts: Prompts) -> Figures:
    picture = prompts.picture(1024, 768)
    contents = [[picture, {"type": "text", "text": text}] for text in _QUESTIONS]
    return await _ask_both(server, [chat(content, _NUM_OUTPUT_TOKENS) for content in contents])


def _prefix_trials(options: Options) -> Sequence[Trial]:
    contenders = for_text(options, 1, 2 * _NUM_PREFIX_TOKENS)
    return [Trial(*contender, _same_prefix) for contender in contenders]


def _image_trials(options: Options) -> Sequence[Trial]:
    return [Trial(*contender, _same_image) for contender in for_images(options, 1, options.vision_model)]


SCENARIOS = (
    Scenario("same-prefix", "Two questions about one 1,000-token text.", _SECOND_OVER_FIRST, _prefix_trials),
    Scenario("same-image", "Two questions about one 1024x768 image.", _SECOND_OVER_FIRST, _image_trials),
)
