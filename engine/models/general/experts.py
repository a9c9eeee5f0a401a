"""A mixture of experts on a CPU, where each expert's matrices are packed like any linear layer's."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.linear import Linear
from ..loader import WeightLoader


class PackedExperts(nn.Module):
    """Sorts the rows by expert, so that each expert is read once a step."""

    def __init__(self, module: Any, activations: Any, loader: WeightLoader) -> None:
        """`activations` is a copy of the module without its matrices, for the work between them."""
        super().__init__()
        self._activations = activations
        self._up = _load(module, "gate_up_proj" if module.has_gate else "up_proj", loader)
        self._down = _load(module, "down_proj", loader)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, (num_rows, top_k) = self._activations, top_k_index.shape
        experts, order = top_k_index.flatten().sort()
        used, sizes = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

        def multiply(linears: list[Linear], rows: Tensor) -> Tensor:
            groups = rows.contiguous().split_with_sizes(sizes)
            return torch.cat([linears[expert](group) for expert, group in zip(used, groups, strict=True)])

        rows = multiply(self._up, hidden_states.index_select(0, order // top_k))
        rows = multiply(self._down, module._apply_gate(rows) if module.has_gate else module.act_fn(rows))
        if module.has_post_expert_norm:
            rows = module._apply_post_expert_norm(rows, experts)
        by_token = rows.index_select(0, order.argsort()).view(num_rows, top_k, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _load(module: Any, name: str, loader: WeightLoader) -> list[Linear]:
    weights = getattr(module, name).mT if module.is_transposed else getattr(module, name)
    biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
    return [loader.linear(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
