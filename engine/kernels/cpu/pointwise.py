import numpy as np
import torch
from torch import Tensor

from ..pointwise import Pointwise
from . import kernels


class CompiledPointwise(Pointwise):
    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        given = rows.numpy()
        if given.ndim != 2 or not given.flags.c_contiguous:
            return super().norm(rows, weight, epsilon)
        output = np.empty_like(given)
        kernels.norm(given, weight.numpy(), epsilon, output)
        return torch.from_numpy(output)

    def gate(self, gate_up: Tensor) -> Tensor:
        given = gate_up.numpy()
        output = np.empty((len(given), given.shape[1] // 2), np.float32)
        kernels.gate(given, output)
        return torch.from_numpy(output)

    def gelu_tanh(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        kernels.gelu_tanh(rows.view(-1, rows.shape[-1]).numpy())
        return rows
