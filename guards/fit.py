"""Whether a prompt and its reply can ever fit: in the context and in the real cache."""

from ..contract.errors import Code, Refusal
from ..contract.model import Capacity, Limits
from .apis.openai import ElasticChatRequest, GenerationRequest
from .text.prompts import Prompt

_MORE_CACHE = "or start with a larger --kv-cache-memory-bytes"


def truncate(prompt: Prompt, request: GenerationRequest, limits: Limits) -> Prompt:
    wanted = request.truncate_prompt_tokens
    if wanted is None:
        return prompt
    if wanted == -1:
        wanted = limits.max_model_len - (request.max_completion_tokens or request.max_tokens or 1)
    if not 1 <= wanted <= limits.max_model_len:
        message = f"truncate_prompt_tokens keeps {wanted} tokens; it must keep 1 to {limits.max_model_len}."
        raise Refusal(Code.INVALID_VALUE, message, "truncate_prompt_tokens")
    return prompt.keep_last(wanted)


def fit_reply(
    prompt: Prompt, request: GenerationRequest, default: int, limits: Limits, capacity: Capacity
) -> int:
    """The most tokens that the reply may have. A number that the caller gave is honoured or refused."""
    length = len(prompt.token_ids)
    if length == 0:
        raise Refusal(Code.INVALID_VALUE, f"{prompt.param} is empty; give at least one token.", prompt.param)
    field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(request, field)
    if (
        isinstance(request, ElasticChatRequest)
        and asked
        and request.min_tokens <= asked <= limits.max_model_len
    ):
        default, asked = asked, None
    needed = max(1, request.min_tokens) if asked is None else asked
    for limit, name, cure in (
        (
            limits.max_model_len,
            "This model's maximum context length is",
            "or start with a larger --max-model-len if the model allows one",
        ),
        # Clients recognise the error by these words, so both cases have them.
        (capacity.num_tokens, "With its cache, this model's maximum context length is", _MORE_CACHE),
    ):
        if length + needed > limit:
            in_images = sum(span.length for span in prompt.spans)
            raise Refusal(
                Code.CONTEXT_LENGTH_EXCEEDED,
                f"{name} {limit} tokens, but the request needs {length + needed}: {length} in {prompt.param}"
                f"{f' ({in_images} of them for images)' if in_images else ''} and {needed} for the reply. "
                f"Shorten the prompt or lower {field}, {cure}.",
                prompt.param if length >= limit or asked is None else field,
            )
    if request.min_tokens > needed:
        message = f"min_tokens is {request.min_tokens}, but it must be at most {field}, which is {needed}."
        raise Refusal(Code.INVALID_VALUE, message, "min_tokens")
    room = min(limits.max_model_len, capacity.num_tokens) - length
    return max(needed, min(default, room)) if asked is None else asked
