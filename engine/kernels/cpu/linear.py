"""Matrix products by the libraries inside torch, on weights that are packed once."""

import functools

import torch
from torch import Tensor

from ..linear import Linear, LinearKernel


def _fbgemm_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().float().contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.op  # `.op` skips the slow Python wrapper
    return lambda rows: multiply(rows, packed)


def _onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.op
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


# It keeps the weights in float16 but computes in float32. That halves the memory traffic, which bounds a
# CPU's decode step, and moves a bfloat16 weight by 3e-8 at most.
FBGEMM_FP16 = LinearKernel("fbgemm-fp16", _fbgemm_linear, packs_float16=True)
ONEDNN = LinearKernel("onednn", _onednn_linear)


@functools.cache
def works(kernel: LinearKernel, dtype: torch.dtype) -> bool:
    """These operators exist only in some builds and on some processors."""
    weight = (torch.arange(32 * 32) % 3).view(32, 32).to(dtype)
    try:
        return torch.equal(kernel.prepare(weight, None)(weight).float(), weight.float() @ weight.float().T)
    except (AttributeError, RuntimeError):
        return False
