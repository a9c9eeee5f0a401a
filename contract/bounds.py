"""Sizes past which input is refused before any work is spent on it. Ordinary input is well below them."""

MAX_IMAGE_BYTES = 64 * 2**20  # a 48-megapixel JPEG has up to 25 MiB
MAX_IMAGE_PIXELS = 2**27  # a 108-megapixel photo passes, and one decoded copy takes at most 512 MiB
MAX_BODY_BYTES = 128 * 2**20  # the largest image is 86 MiB as base64
MAX_GATEWAY_BYTES = 2 * 2**30  # all that the gateway holds for all requests together
MAX_OUTPUT_BYTES = 2**30  # of that, one request's tokens and scores, if its max_tokens is reached

TOKEN_BYTES = 48  # a Python integer in a list, and its offset in the text


def score_bytes(num_top_logprobs: int | None) -> int:
    """What the gateway holds for one token's packed score."""
    return 0 if num_top_logprobs is None else 32 + 17 * num_top_logprobs
