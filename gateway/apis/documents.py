"""Encodes JSON documents. A generator stands for an array, so that a large one need never exist whole."""

from collections.abc import Iterator
from types import GeneratorType

import msgspec

_NESTED = (dict, GeneratorType)

encode = msgspec.json.Encoder(enc_hook=list).encode


def encode_in_pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, GeneratorType):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from encode_in_pieces(item)
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(item, _NESTED) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(key))
            yield from encode_in_pieces(item)
        yield b"}"
    else:
        yield encode(value)


def as_event(document: object, name: str | None = None) -> bytes:
    """One server-sent event."""
    data = b"data: %b\n\n" % encode(document)
    return b"event: %b\n%b" % (name.encode(), data) if name else data
