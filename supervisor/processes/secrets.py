"""Keeps API keys and tokens from child processes, which parse callers' images and grammars."""

import os

import msgspec

from ...contract.settings import Settings

_HUB_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SECRET_SUFFIXES = ("API_KEY", *_HUB_VARIABLES)
_SHORTEST_DISTINCT_CHARS = 16  # a shorter key, such as "selfright", may be part of PATH by chance
_SHORTEST_SECRET_CHARS = 5  # a shorter key, such as "1", may equal CUDA_VISIBLE_DEVICES by chance


def hub_token(settings: Settings) -> str | None:
    """None leaves it to the hub's client, which reads the file that `hf auth login` wrote."""
    tokens = (settings.hf_token, *(os.environ.get(name, "").strip() for name in _HUB_VARIABLES))
    return next(filter(None, tokens), None)


def without_secrets(settings: Settings) -> Settings:
    return msgspec.structs.replace(settings, api_key=(), hf_token=None)


def child_environment(settings: Settings) -> dict[str, str]:
    """Also drops a variable of any name that holds a key, as KEY does in `--api-key "$KEY"`."""
    secrets = [*settings.api_key, hub_token(settings) or ""]
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith(_SECRET_SUFFIXES) and not any(_holds(value, each) for each in secrets)
    }


def _holds(value: str, secret: str) -> bool:
    if len(secret) >= _SHORTEST_DISTINCT_CHARS:
        return secret in value
    return len(secret) >= _SHORTEST_SECRET_CHARS and secret == value
