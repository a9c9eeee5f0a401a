"""Rules on each prompt: what an engine could never run."""

from ...contract.errors import Code, Refusal
from .candidate import Candidate


def images_fit_the_cache(candidate: Candidate) -> None:
    """For models whose images have a cross-attention cache of their own."""
    capacity = candidate.capacity
    for prompt in candidate.prompts:
        if capacity.cross_pages_for(prompt.num_images) > capacity.num_cross_pages:
            limit = capacity.num_cross_pages * capacity.page_size // capacity.cross_slots_per_image
            message = (
                f"The request has {prompt.num_images} images, and the cache holds {limit}. "
                "Send fewer, or start with a larger --kv-cache-memory-bytes."
            )
            raise Refusal(Code.TOO_MANY_IMAGES, message, "messages")


def each_fits_one_step(candidate: Candidate) -> None:
    """Without chunked prefill, a prompt cannot be split among steps."""
    if candidate.settings.enable_chunked_prefill:
        return
    budget = candidate.limits.max_num_batched_tokens
    for prompt in candidate.prompts:
        if (length := len(prompt.token_ids)) > budget:
            raise Refusal(
                Code.IMAGE_EXCEEDS_BATCH_BUDGET if prompt.spans else Code.CONTEXT_LENGTH_EXCEEDED,
                f"{prompt.param} has {length} tokens, and one step holds {budget}. "
                "Shorten it, or start with a larger --max-num-batched-tokens or --enable-chunked-prefill.",
                prompt.param,
            )
