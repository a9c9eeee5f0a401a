"""Finished image features, kept outside the engine: neither a crash nor a second question encodes twice."""

from collections import OrderedDict
from collections.abc import Iterable

from ..contract.arrays import Array
from ..contract.images import ImageUnit

_CAPACITY_BYTES = 512 * 2**20


class FeatureStore:
    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self.num_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._features: OrderedDict[str, Array] = OrderedDict()  # least recently used first

    def add(self, key: str, features: Array) -> None:
        self.discard([key])
        self._features[key] = features
        self.num_bytes += len(features.data)
        while self.num_bytes > self._capacity_bytes:
            self.discard([next(iter(self._features))])

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            if features := self._features.pop(key, None):
                self.num_bytes -= len(features.data)

    def clear(self) -> None:
        self.discard(list(self._features))

    def complete(self, units: dict[str, ImageUnit]) -> dict[str, ImageUnit]:
        """The units to send: features in place of pixels, where they are known."""
        known = {key: self._features[key] for key in units if key in self._features}
        for key in known:
            self._features.move_to_end(key)
        return units | {
            key: ImageUnit(None, units[key].geometry, features) for key, features in known.items()
        }
