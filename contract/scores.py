"""Scores as the gateway keeps them."""

from collections.abc import Iterable, Iterator
from typing import Self

import msgspec

from .jobs import Score

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Score)


class PackedScores:
    """A list of scores at a tenth of the size. As objects, millions of them would stall the collector."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []

    def __iadd__(self, scores: Iterable[Score]) -> Self:
        self._packed += map(_ENCODER.encode, scores)
        return self

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Score:
        return _DECODER.decode(self._packed[index])

    def __iter__(self) -> Iterator[Score]:
        return map(_DECODER.decode, self._packed)

    def clear(self) -> None:
        self._packed.clear()
