"""The fused layers on NumPy's arrays, for a CPU. They make the same kernel calls as `layers.py`.

Each layer's weights flush the processor's caches, so the torch calls around the kernels run from memory.
They took a quarter of a small model's decode step.
"""

import numpy as np
import torch
from torch import Tensor

from ..kernels.cpu import row_kernels
from ..kernels.cpu.attention import CompiledAttention
from ..kernels.cpu.compiler import Floats
from ..kernels.cpu.elements import arrays_of, floats_of
from ..kernels.cpu.linear import CompiledLinear
from ..kernels.cpu.pointwise import NO_UPDATE, gate, norm
from .layers import ForwardContext, RmsNorm, SelfAttentionLayer


class _Layer:
    def __init__(self, layer: SelfAttentionLayer) -> None:
        self.spec = layer.cache_spec
        self.qkv, self.output, self.gate_up, self.down = (
            each.multiply
            for each in (layer.qkv, layer.output, layer.mlp.gate_up, layer.mlp.down)
            if isinstance(each, CompiledLinear)
        )
        self.attention_norm, self.mlp_norm = _arguments(layer.attention_norm), _arguments(layer.mlp_norm)
        self.head_norms: list[tuple[slice, Floats, float]] = []
        if norms := layer.head_norms:
            num_heads, stop = self.spec.num_heads, self.spec.num_heads + self.spec.num_kv_heads
            self.head_norms = [
                (slice(num_heads), floats_of(norms.query_weight), norms.epsilon),
                (slice(num_heads, stop), floats_of(norms.key_weight), norms.epsilon),
            ]


class ArrayLayers:
    def __init__(self, layers: list[SelfAttentionLayer], final_norm: RmsNorm) -> None:
        """All their products must be compiled ones, and they must be the only rank's."""
        self._layers = [_Layer(layer) for layer in layers]
        self._final_norm = _arguments(final_norm)

    def __call__(self, residual: Tensor, context: ForwardContext, depth: int) -> Tensor:
        attention, hidden, update = context.attention, residual.numpy(), NO_UPDATE
        assert isinstance(attention, CompiledAttention)
        angles = context.rotation.numpy().view(np.float32)
        pages, offsets = (each.numpy() for each in context.slots)
        rope_and_store = row_kernels.rope_and_store(attention.pool.storage.dtype)
        num_rows, caches = len(hidden), arrays_of(attention.pool)
        for index, layer in enumerate(self._layers[:depth]):
            head_dim = layer.spec.head_dim
            heads = layer.qkv(norm(hidden, update, *layer.attention_norm)).reshape(num_rows, -1, head_dim)
            for some, weight, epsilon in layer.head_norms:
                rows = np.ascontiguousarray(heads[:, some]).reshape(-1, head_dim)
                heads[:, some] = norm(rows, NO_UPDATE, weight, epsilon).reshape(num_rows, -1, head_dim)
            queries = np.empty((num_rows, layer.spec.num_heads, head_dim), np.float32)
            rope_and_store(heads, angles, pages, offsets, *caches[index], queries)
            attended = attention.attend_floats(index, context.metadata, queries)
            update = layer.output(attended.reshape(num_rows, -1))
            update = layer.down(gate(layer.gate_up(norm(hidden, update, *layer.mlp_norm))))
        return torch.from_numpy(norm(hidden, update, *self._final_norm))


def _arguments(module: RmsNorm) -> tuple[Floats, float]:
    return floats_of(module.weight), module.epsilon
