"""A mixture of experts on a CPU, by the compiled kernels. Each expert is read once a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from ...kernels.cpu import experts_kernel
from ...kernels.cpu.elements import floats_of
from ...kernels.cpu.linear import CompiledLinear, GroupedLinear
from ...planning.module_copy import ACTIVATIONS, activation_of
from ..loader import WeightLoader


class PackedExperts(nn.Module):
    def __init__(self, module: Any, between: Any, loader: WeightLoader) -> None:
        """`between` is a copy of the module without its matrices, for the work between them."""
        super().__init__()
        self._up = _load(module, "gate_up_proj" if module.has_gate else "up_proj", loader)
        self._down = _load(module, "down_proj", loader)
        self._activate = activation_of(between)
        has_usual_gate = module.has_gate and type(module)._apply_gate is _default_apply_gate
        if has_usual_gate and ACTIVATIONS.get(type(module.act_fn)) == "silu":
            self._activate = loader.pointwise.gate
        self._norm = between._apply_post_expert_norm if module.has_post_expert_norm else None
        self._borders = np.arange(len(module.down_proj) + 1)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, chosen = floats_of(hidden_states), top_k_index.numpy()
        order = chosen.argsort(axis=None)
        experts = chosen.ravel()[order]
        offsets = experts.searchsorted(self._borders)
        assert offsets[-1] - offsets[0] == chosen.size == top_k_weights.numel(), (
            "a token chose no known expert"
        )

        rows = self._up(tokens[order // chosen.shape[1]], offsets)
        rows = self._down(floats_of(self._activate(torch.from_numpy(rows))), offsets)
        if self._norm:
            rows = floats_of(self._norm(torch.from_numpy(rows), torch.from_numpy(experts)))
        output = np.zeros((len(tokens), rows.shape[1]), np.float32)
        experts_kernel.mix(rows, order.argsort().reshape(chosen.shape), floats_of(top_k_weights), output)
        return torch.from_numpy(output)


def _load(module: Any, name: str, loader: WeightLoader) -> GroupedLinear:
    def prepare(weight: Tensor, bias: Tensor | None) -> CompiledLinear:
        linear = loader.linear(weight, bias)
        assert isinstance(linear, CompiledLinear)
        return linear

    weights = getattr(module, name).mT if module.is_transposed else getattr(module, name)
    return GroupedLinear(weights, getattr(module, f"{name}_bias") if module.has_bias else None, prepare)
