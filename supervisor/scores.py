"""Log probabilities, packed for the journal."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Self

import msgspec

from ..contract.jobs import Score

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Score)


class PackedScores:
    """A list of scores at a tenth of the size. As objects, millions would stall garbage collection."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._starts = array("Q", [0])

    def __iadd__(self, scores: Iterable[Score]) -> Self:
        for score in scores:
            self._data += _ENCODER.encode(score)
            self._starts.append(len(self._data))
        return self

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Score:
        return _DECODER.decode(self._data[self._starts[index] : self._starts[index + 1]])

    def __iter__(self) -> Iterator[Score]:
        return map(self.__getitem__, range(len(self)))
