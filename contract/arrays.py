"""A tensor as plain bytes, so that it can pass through the gateway without torch or pickle."""

import msgspec


class Array(msgspec.Struct, frozen=True):
    dtype: str  # torch's name for it, such as "uint8" or "bfloat16"
    shape: tuple[int, ...]
    data: bytes
