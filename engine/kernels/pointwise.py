"""The operations that treat each row alone, in plain torch. `cpu/pointwise.py` has compiled versions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .kv_pool import KVPool, Slots


class Pointwise:
    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(rows, weight.shape, weight, epsilon)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def gelu_tanh(self, rows: Tensor) -> Tensor:
        """May overwrite `rows`."""
        return F.gelu(rows, approximate="tanh")

    def rope_and_store(
        self, heads: Tensor, rotation: Tensor, pool: KVPool, layer: int, slots: Slots
    ) -> Tensor:
        """Apply RoPE to the queries and keys, write the keys and values to the pool, and return the queries.

        `heads` is [rows, queries + keys + values, head_dim], and may be overwritten. Each two adjacent
        channels are one complex number, which `rotation` [rows, 1, head_dim / 2] multiplies.
        """
        num_heads, num_kv_heads = pool.num_heads, pool.num_kv_heads
        rotated = heads.narrow(1, 0, num_heads + num_kv_heads)
        if heads.dtype == torch.float32:
            rotated.view(torch.complex64).mul_(rotation)
        else:
            rotated.copy_((rotated.float().view(torch.complex64) * rotation).view(torch.float32))
        queries, keys, values = heads.split_with_sizes([num_heads, num_kv_heads, num_kv_heads], dim=1)
        pool.write(layer, slots, keys, values)
        return queries
