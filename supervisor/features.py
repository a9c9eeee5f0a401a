"""Finished image features, kept outside the engine: neither a crash nor a second question encodes twice."""

from collections.abc import Iterable

from cachetools import LRUCache

from ..contract.arrays import Array
from ..contract.images import ImageUnit

_CAPACITY_BYTES = 512 * 2**20


class FeatureStore:
    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self._features: LRUCache[str, Array] = LRUCache(capacity_bytes, lambda array: len(array.data))

    @property
    def num_bytes(self) -> int:
        return int(self._features.currsize)

    def add(self, key: str, features: Array) -> None:
        if len(features.data) <= self._features.maxsize:
            self._features[key] = features

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._features.pop(key, None)

    def clear(self) -> None:
        self._features.clear()

    def complete(self, units: dict[str, ImageUnit]) -> dict[str, ImageUnit]:
        """The units to send: features in place of pixels, where they are known."""
        return {
            key: ImageUnit(None, unit.geometry, self._features[key]) if key in self._features else unit
            for key, unit in units.items()
        }
