"""The operations that treat each row alone, by the compiled kernels."""

import numpy as np
import torch
from torch import Tensor

from ..kv_pool import KVPool, Slots
from ..pointwise import HeadNorms, Pointwise
from . import row_kernels
from .compiler import Floats
from .elements import arrays_of, floats_of, tensor_of

NO_UPDATE = np.empty((0, 0), np.float32)
_GELU_LINEAR = np.sqrt(8 / np.pi)  # (1 + tanh(u)) / 2 is the logistic function of 2u


class CompiledPointwise(Pointwise):
    def residual(self, inputs: Tensor) -> Tensor:
        return inputs.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed = norm(floats_of(rows).reshape(-1, len(weight)), NO_UPDATE, floats_of(weight), epsilon)
        return tensor_of(normed.reshape(rows.shape), rows.dtype)

    def add_norm(self, rows: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if rows.dtype is not torch.float32:
            return super().add_norm(rows, update, weight, epsilon)
        assert rows.shape == update.shape == (len(rows), len(weight))
        return torch.from_numpy(norm(rows.numpy(), floats_of(update), floats_of(weight), epsilon))

    def gate(self, gate_up: Tensor) -> Tensor:
        return tensor_of(gate(floats_of(gate_up)), gate_up.dtype)

    def gelu_tanh(self, rows: Tensor) -> Tensor:
        return _swish(rows, _GELU_LINEAR, 0.044715 * _GELU_LINEAR)

    def swish(self, rows: Tensor, slope: float) -> Tensor:
        return _swish(rows, slope, 0)

    def rope_and_store(
        self,
        heads: Tensor,
        rotation: Tensor,
        pool: KVPool,
        layer: int,
        slots: Slots,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        spec = pool.specs[layer]
        if norms:
            self._norm_heads(heads, spec, norms)
        pages, offsets = (each.numpy() for each in slots)
        queries = np.empty((len(heads), spec.num_heads, spec.head_dim), np.float32)
        angles, (keys, values) = rotation.numpy().view(np.float32), arrays_of(pool)[layer]
        kernel = row_kernels.rope_and_store(pool.storage.dtype)
        kernel(floats_of(heads), angles, pages, offsets, keys, values, queries)
        return tensor_of(queries, heads.dtype)


def norm(rows: Floats, update: Floats, weight: Floats, epsilon: float) -> Floats:
    output = np.empty_like(rows)
    row_kernels.norm(rows, update, weight, epsilon, output)
    return output


def gate(gate_up: Floats) -> Floats:
    output = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    row_kernels.gate(gate_up, output)
    return output


def _swish(rows: Tensor, linear: float, cubic: float) -> Tensor:
    floats = floats_of(rows)
    row_kernels.swish(floats.reshape(-1, rows.shape[-1]), linear, cubic)
    return tensor_of(floats, rows.dtype)
