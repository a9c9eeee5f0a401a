"""Long sampled requests, for tests that need something to be running."""

from support.replies import chat


def sampled(seed, max_tokens=400, **fields):
    body = chat(f"Tell story number {seed}.", seed=seed, temperature=1, max_tokens=max_tokens)
    return body | {"ignore_eos": True, "return_token_ids": True, **fields}


def endless(seed=0):
    """As long as the context allows."""
    return sampled(seed, max_tokens=None)
