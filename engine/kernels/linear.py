"""The matrix product of a linear layer, in plain torch. `cpu/linear.py` has faster kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


class LinearKernel(NamedTuple):
    name: str  # as /status shows it
    prepare: Callable[[Tensor, Tensor | None], Linear]  # takes the weight and the bias
    packs_float16: bool = False  # it takes the weight as the checkpoint stores it, and keeps a float16 copy


def _torch_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda rows: F.linear(rows, weight, bias)


TORCH = LinearKernel("torch", _torch_linear)
