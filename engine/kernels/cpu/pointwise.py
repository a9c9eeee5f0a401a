"""The operations that treat each row alone, by the compiled kernels."""

import numpy as np
import torch
from torch import Tensor

from ..kv_pool import KVPool, Slots
from ..pointwise import HeadNorms, Pointwise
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

    def rope_and_store(
        self,
        heads: Tensor,
        rotation: Tensor,
        pool: KVPool,
        layer: int,
        slots: Slots,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        if not pool.is_head_major:
            return super().rope_and_store(heads, rotation, pool, layer, slots, norms)
        spec = pool.specs[layer]
        if norms:
            self._norm_heads(heads, spec, norms)
        pages, offsets = slots
        queries = np.empty((len(heads), spec.num_heads, spec.head_dim), np.float32)
        pairs = rotation.numpy().view(np.float32)
        kernels.rope_and_store(
            heads.numpy(), pairs, pages.numpy(), offsets.numpy(), pool.arrays[layer], pool.page_size, queries
        )
        return torch.from_numpy(queries)
