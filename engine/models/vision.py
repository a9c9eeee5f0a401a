"""The vision tower, which runs apart from the decoder, on batches of images or tiles."""

import math
from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUTanh

from ...contract.images import ImageUnit
from ..families.base import VisionFamily
from .loader import WeightLoader

_MAX_BATCH_PATCHES = 8192  # enough to keep a GPU busy. A larger unit goes alone


class _LoadedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, loader: WeightLoader) -> None:
        super().__init__()
        self._linear = loader.linear(linear.weight, linear.bias)

    def forward(self, rows: Tensor) -> Tensor:
        return self._linear(rows.reshape(-1, rows.shape[-1])).view(*rows.shape[:-1], -1)


class _Gelu(nn.Module):
    def __init__(self, loader: WeightLoader) -> None:
        super().__init__()
        self._pointwise = loader.pointwise

    def forward(self, rows: Tensor) -> Tensor:
        return self._pointwise.gelu_tanh(rows)


class VisionTower:
    def __init__(
        self, family: VisionFamily, checkpoint: Any, loader: WeightLoader, *, is_batch_invariant: bool = False
    ) -> None:
        """Replaces the tower's weights inside `checkpoint` by loaded ones, and leaves the decoder's."""
        self._family = family
        self._checkpoint = checkpoint
        self._loader = loader
        self._num_weights = 0
        # The tower's kernels are torch's, whose rounding may depend on the batch.
        self._max_batch_patches = 0 if is_batch_invariant else _MAX_BATCH_PATCHES
        family.speed_up(checkpoint)
        self._load(family.tower(checkpoint), skip=checkpoint.get_decoder())

    def encode(self, units: list[ImageUnit]) -> list[Tensor]:
        """Each unit's features, on the device."""
        return [
            each for batch in self.batches(units) for each in self._family.encode(self._checkpoint, batch)
        ]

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

    def _load(self, module: nn.Module, skip: nn.Module) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            self._num_weights += parameter.numel()
            setattr(module, name, nn.Parameter(self._loader.tensor(parameter), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):
            # Rotary frequencies must stay in float32.
            module._buffers[name] = buffer.to(self._loader.device, copy=True)
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                self._num_weights += child.weight.numel()
                setattr(module, name, _LoadedLinear(child, self._loader))
            elif type(child) is GELUTanh:
                setattr(module, name, _Gelu(self._loader))
            elif child is not skip:
                self._load(child, skip)
