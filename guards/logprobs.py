"""How many of the likeliest tokens a request may ask to see at each position."""

import msgspec

from ..contract.checks import ReplyOptions
from ..contract.errors import Code, Refusal
from ..contract.model import Limits
from ..contract.settings import ALL, Settings
from .apis.openai import ChatRequest, GenerationRequest
from .text.prompts import Prompt

# More would make one step take seconds, and stall every other request.
_MAX_LOGPROBS_A_STEP = 2**21


def fit_logprobs(
    request: GenerationRequest,
    prompts: list[Prompt],
    options: ReplyOptions,
    settings: Settings,
    limits: Limits,
    vocabulary_size: int,
) -> ReplyOptions:
    """The options, with -1 replaced by the size of the vocabulary."""
    limit = vocabulary_size if settings.max_logprobs == ALL else settings.max_logprobs
    scores_prompt = options.echo or options.num_prompt_logprobs is not None
    num_positions = request.n * sum(len(prompt.token_ids) if scores_prompt else 1 for prompt in prompts)
    step_limit = _MAX_LOGPROBS_A_STEP // max(1, min(num_positions, limits.max_num_batched_tokens))

    def fit(asked: int | None, param: str) -> int | None:
        if asked is None:
            return None
        count = vocabulary_size if asked == ALL else asked
        given = f"{param} is {asked}" + (f" (all {count} tokens)" if asked == ALL else "")
        if count > limit:
            cure = "" if settings.max_logprobs == ALL else ", or start with a larger --max-logprobs"
            raise Refusal(
                Code.INVALID_VALUE, f"{given}, but it must be at most {limit}; lower it{cure}.", param
            )
        if count > step_limit:
            message = (
                f"{given}, but for {num_positions} positions at once it must be at most {step_limit}; "
                "lower it or n, or score fewer tokens."
            )
            raise Refusal(Code.INVALID_VALUE, message, param)
        return count

    return msgspec.structs.replace(
        options,
        num_logprobs=fit(
            options.num_logprobs, "top_logprobs" if isinstance(request, ChatRequest) else "logprobs"
        ),
        num_prompt_logprobs=fit(options.num_prompt_logprobs, "prompt_logprobs"),
    )
