"""Rules that come from the running engine: what it says that it cannot do."""

from collections import Counter

from ...contract.errors import Code, Refusal
from ...contract.model import Feature
from ..apis.openai import CompletionRequest
from .candidate import Candidate


def features_are_supported(candidate: Candidate) -> None:
    asked = _features_of(candidate)
    for feature, reason in candidate.capacity.unsupported:
        if feature in asked:
            message = f"This server's engine does not support {feature}: {reason.rstrip('.')}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, asked[feature])


def images_fit_the_encoder(candidate: Candidate) -> None:
    """An engine that encodes an image in one go would leave a larger one waiting for ever."""
    budget = candidate.capacity.max_image_tokens
    if budget is None:
        return
    for prompt in candidate.prompts:
        for number, span in enumerate(prompt.spans, start=1):
            # The encoder fills the placeholders, which far outnumber the span's row markers and fences.
            cost = max(Counter(prompt.token_ids[span.start : span.stop]).values())
            if cost > budget:
                message = (
                    f"Image {number} costs {cost} tokens, and one step encodes {budget}. "
                    "Send a smaller image, or start with a larger --max-num-batched-tokens."
                )
                raise Refusal(Code.IMAGE_EXCEEDS_BATCH_BUDGET, message, prompt.param)


def _features_of(candidate: Candidate) -> dict[Feature, str]:
    """Each with the field that asks for it."""
    request, asked = candidate.request, dict[Feature, str]()
    for prompt in candidate.prompts:
        for unit in prompt.units.values():
            asked["images" if unit.pixels else "image_embeds"] = prompt.param
    if isinstance(request, CompletionRequest):
        if request.echo and request.logprobs is not None:
            asked["prompt_logprobs"] = "echo"
        if request.prompt_logprobs is not None:
            asked["prompt_logprobs"] = "prompt_logprobs"
    return asked
