"""Rules on all of a request's choices together, which bound the memory that it takes in the gateway."""

from ...contract.bounds import MAX_OUTPUT_BYTES, TOKEN_BYTES, score_bytes
from ...contract.errors import Code, Refusal
from .candidate import Candidate

_MAX_PROMPT_TOKENS = 2**21


def prompts_are_bounded(candidate: Candidate) -> None:
    total = candidate.request.n * sum(len(prompt.token_ids) for prompt in candidate.prompts)
    if total > _MAX_PROMPT_TOKENS:
        message = (
            f"The choices have {total} prompt tokens in all, and the limit is {_MAX_PROMPT_TOKENS}; "
            "lower n or send fewer prompts."
        )
        raise Refusal(Code.INVALID_VALUE, message, "n")


def output_is_bounded(candidate: Candidate) -> None:
    """Refuses now what would otherwise fail after minutes of work."""
    request = candidate.request
    field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    if getattr(request, field) is None:
        return  # such a reply usually ends long before its limit
    num_tokens = request.n * sum(candidate.reply_lengths)
    num_bytes = num_tokens * (TOKEN_BYTES + score_bytes(candidate.num_top_logprobs))
    if num_bytes > MAX_OUTPUT_BYTES:
        message = (
            f"The choices may have {num_tokens} tokens in all, which would take {num_bytes // 2**20} MiB, "
            f"and the limit is {MAX_OUTPUT_BYTES // 2**20} MiB. Lower {field}, n or the logprobs."
        )
        raise Refusal(Code.REQUEST_TOO_LARGE, message, field)
