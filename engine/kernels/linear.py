"""The matrix product of a linear layer, in plain torch. `cpu/linear.py` has faster kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs], in the same dtype


class PackedLinear(ABC):
    """A linear layer that keeps its own copy of the weight, in a layout of its own."""

    @abstractmethod
    def __call__(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def weight_rows(self, indices: Tensor) -> Tensor:
        """With these, a head that is tied to the embeddings needs no table beside it."""


class LinearKernel(NamedTuple):
    name: str  # as /status shows it
    prepare: Callable[[Tensor, Tensor | None], Linear]  # takes the weight and the bias
    is_batch_invariant: bool = False
    packs: bool = False  # it gives a PackedLinear, whose rows may have any dtype


def _torch_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    # The compiled kernels of a CPU give float32 rows whatever the weights are.
    return lambda rows: F.linear(rows.to(weight.dtype), weight, bias).to(rows.dtype)


TORCH = LinearKernel("torch", _torch_linear)
