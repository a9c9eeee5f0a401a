"""A layer's work on single rows, in plain torch. `cpu/pointwise.py` does the same with compiled kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Pointwise:
    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(rows, weight.shape, weight, epsilon)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def gelu_tanh(self, rows: Tensor) -> Tensor:
        """May overwrite `rows`."""
        return F.gelu(rows, approximate="tanh")
