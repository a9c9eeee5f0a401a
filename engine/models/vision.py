"""The vision tower, which runs apart from the decoder, on batches of images or tiles."""

import math
from typing import Any

from torch import Tensor

from ...contract.images import ImageUnit
from ..families.base import VisionFamily
from ..kernels.choice import choose_tower_functions
from .loader import WeightLoader
from .modules import load_module

_MAX_BATCH_PATCHES = 8192  # enough to keep a GPU busy. A larger unit goes alone


class VisionTower:
    def __init__(
        self, family: VisionFamily, checkpoint: Any, loader: WeightLoader, *, is_batch_invariant: bool = False
    ) -> None:
        """Replaces the tower's weights inside `checkpoint` by loaded ones, and leaves the decoder's."""
        self._family = family
        self._checkpoint = checkpoint
        # The tower's kernels are torch's, whose rounding may depend on the batch.
        self._max_batch_patches = 0 if is_batch_invariant else _MAX_BATCH_PATCHES
        self._functions = choose_tower_functions(loader.device.type, loader.dtype)
        family.speed_up(checkpoint)
        self._num_weights = load_module(family.tower(checkpoint), loader, skip=checkpoint.get_decoder())

    def encode(self, units: list[ImageUnit]) -> list[Tensor]:
        """Each unit's features, on the device."""
        with self._functions:
            batches = [self._family.encode(self._checkpoint, batch) for batch in self.batches(units)]
        return [each for batch in batches for each in batch]

    def batches(self, units: list[ImageUnit]) -> list[list[ImageUnit]]:
        batches: list[list[ImageUnit]] = []
        room = 0
        for unit in units:
            num_patches = math.prod(self._family.encoder_shape(unit))
            if num_patches > room:
                batches.append([])
                room = self._max_batch_patches
            batches[-1].append(unit)
            room -= num_patches
        return batches

    def flops(self, unit: ImageUnit) -> float:
        count, length = self._family.encoder_shape(unit)
        # A transformer of width w has about 12 w^2 weights a layer, and towers are about 1,000 wide.
        attention = 4 * length * self._num_weights / (12 * 1000)
        return count * length * (2 * self._num_weights + attention)
