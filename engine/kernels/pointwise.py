"""The operations that treat each row alone, in plain torch. `cpu/` and `cuda/` have faster versions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kv_pool import CacheSpec, KVPool, Slots


class HeadNorms(NamedTuple):
    """RMS norms of each query head and each key head, which come before RoPE."""

    query_weight: Tensor
    key_weight: Tensor
    epsilon: float


class Pointwise:
    def residual(self, inputs: Tensor) -> Tensor:
        """A contiguous copy, in the dtype that rows have between these kernels."""
        return inputs.clone(memory_format=torch.contiguous_format)

    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(rows, weight.shape, weight, epsilon)

    def add_norm(self, rows: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `rows` in place, and give the norm of the sum."""
        return self.norm(rows.add_(update), weight, epsilon)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def gelu_tanh(self, rows: Tensor) -> Tensor:
        """May overwrite `rows`."""
        return F.gelu(rows, approximate="tanh")

    def swish(self, rows: Tensor, slope: float) -> Tensor:
        """SiLU if the slope is 1. May overwrite `rows`."""
        return F.silu(rows) if slope == 1 else rows * torch.sigmoid(slope * rows)

    def rope_and_store(
        self,
        heads: Tensor,
        rotation: Tensor,
        pool: KVPool,
        layer: int,
        slots: Slots,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Apply RoPE to the queries and keys, write the keys and values to the pool, and return the queries.

        `heads` is [rows, queries + keys + values, head_dim], and may be overwritten. Each two adjacent
        channels are one complex number, which `rotation` [rows, 1, head_dim / 2] multiplies.
        """
        spec = pool.specs[layer]
        if norms:
            self._norm_heads(heads, spec, norms)
        num_heads, num_kv_heads = spec.num_heads, spec.num_kv_heads
        rotated = heads.narrow(1, 0, num_heads + num_kv_heads)
        if heads.dtype == torch.float32:
            rotated.view(torch.complex64).mul_(rotation)
        else:
            rotated.copy_((rotated.float().view(torch.complex64) * rotation).view(torch.float32))
        queries, keys, values = heads.split_with_sizes([num_heads, num_kv_heads, num_kv_heads], dim=1)
        pool.write(layer, slots, keys, values)
        return queries

    def _norm_heads(self, heads: Tensor, spec: CacheSpec, norms: HeadNorms) -> None:
        queries, keys, _ = heads.split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        queries.copy_(self.norm(queries, norms.query_weight, norms.epsilon))
        keys.copy_(self.norm(keys, norms.key_weight, norms.epsilon))
