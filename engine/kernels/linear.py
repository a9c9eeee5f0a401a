"""Matrix products, each by the fastest kernel that keeps the model's answers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu import has_kernels
from .pointwise import Pointwise

Linear = Callable[[Tensor], Tensor]

_MIN_ONEDNN_ELEMENTS = 2**16  # below this, its cost per call outweighs its speed


@dataclass
class WeightLoader:
    """Puts weights where they will be used, in the form they will be used in, and counts their bytes."""

    device: torch.device
    dtype: torch.dtype
    # Keep a half-precision checkpoint's matrices in float16 but compute in float32. That halves the memory
    # traffic that bounds a CPU, and moves a bfloat16 weight by 3e-8 at most.
    packs_halves: bool
    num_bytes: int = 0

    @property
    def pointwise(self) -> Pointwise:
        if has_kernels(self.device.type, self.dtype):
            from .cpu.pointwise import CompiledPointwise

            return CompiledPointwise()
        return Pointwise()

    def tensor(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # Always a copy: a view of the mapped checkpoint would change if someone wrote into the file.
        placed = weight.detach().to(self.device, dtype or self.dtype, copy=True).contiguous()
        self.num_bytes += placed.nbytes
        return placed

    def product(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else self.tensor(bias)
        if self.packs_halves and weight.itemsize == 2 and _fits_float16(weight):
            self.num_bytes += weight.nbytes
            return _float16_product(weight, bias)
        weight = self.tensor(weight)
        if self.device.type == "cpu" and weight.numel() >= _MIN_ONEDNN_ELEMENTS and has_onednn(self.dtype):
            return _onednn_product(weight, bias)
        return lambda rows: F.linear(rows, weight, bias)


@functools.cache
def has_float16_products() -> bool:
    return _works(_float16_product, torch.float32)


@functools.cache
def has_onednn(dtype: torch.dtype) -> bool:
    return _works(_onednn_product, dtype)


def _fits_float16(weight: Tensor) -> bool:
    lowest, highest = weight.aminmax()
    return max(-lowest.item(), highest.item()) <= torch.finfo(torch.float16).max


def _float16_product(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().float().contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.op  # past its Python wrapper
    return lambda rows: multiply(rows, packed)


def _onednn_product(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.op
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


def _works(make: Callable[[Tensor, Tensor | None], Linear], dtype: torch.dtype) -> bool:
    """These operators exist only in some builds and on some processors."""
    weight = (torch.arange(32 * 32) % 3).view(32, 32).to(dtype)
    try:
        return torch.equal(make(weight, None)(weight).float(), weight.float() @ weight.float().T)
    except (AttributeError, RuntimeError):
        return False
