"""The vision tower, which runs apart from the decoder, on one image or tile at a time."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUTanh

from ...contract.arrays import Array
from ...contract.images import ImageUnit
from ..device.tensors import to_array
from ..families.base import VisionFamily
from .loader import WeightLoader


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
    def __init__(self, family: VisionFamily, checkpoint: Any, loader: WeightLoader) -> None:
        """Replaces the tower's weights inside `checkpoint` by loaded ones, and leaves the decoder's."""
        self._family = family
        self._checkpoint = checkpoint
        self._loader = loader
        self._num_weights = 0
        self._load(family.tower(checkpoint), skip=checkpoint.get_decoder())

    def encode(self, unit: ImageUnit) -> Array:
        return to_array(self._family.encode(self._checkpoint, unit))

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
