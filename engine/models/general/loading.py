"""Loads a transformers model's weights into a copy of it, whose costliest modules are ours."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu import has_kernels
from ...kernels.linear import Linear
from ...planning.module_copy import ACTIVATIONS, Function, ModuleCopier
from ...planning.recurrence import PackedLayer, is_recurrent
from ..loader import WeightLoader
from .attention import NAME, current_pass


class LoadingCopier(ModuleCopier):
    def __init__(self, checkpoint: Any, loader: WeightLoader) -> None:
        # On a CPU, rows are float32 from one kernel to the next, as in the fused decoder.
        self._is_cpu = loader.device.type == "cpu"
        super().__init__(NAME, loader.device, torch.float32 if self._is_cpu else loader.dtype)
        self._loader = loader
        self.is_batch_invariant = self._is_cpu  # whether the modules that it has put in are
        self._table, head = checkpoint.get_input_embeddings().weight, checkpoint.get_output_embeddings()
        self._look_up, self._tied_head = loader.embeddings(
            self._table, head.weight if head.weight is self._table else None
        )

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight is not self._table or not (head := self._tied_head):
            return self._loader.linear(weight, bias)
        if bias is None:
            return head
        loaded_bias = self.tensor(bias)
        return lambda rows: head(rows) + loaded_bias

    def table(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return self._look_up if weight is self._table else self._loader.embeddings(weight, None)[0]

    def experts(self, module: Any) -> nn.Module:
        if self._loader.packs(module.down_proj):
            from .experts import PackedExperts  # imports only where the kernels compile

            return PackedExperts(module, self.between_products(module), self._loader)
        self.is_batch_invariant = False
        experts = self.clone(module, self.tensor)
        experts.config._experts_implementation = "grouped_mm"
        grouped: nn.Module = experts
        return grouped

    def tensor(self, weight: Tensor) -> Tensor:
        # Beside half-precision weights, a model keeps in float32 those that rounding would spoil.
        is_wider = weight.itemsize > self._table.itemsize
        return self._loader.tensor(
            weight, self.dtype if weight.is_floating_point() and not is_wider else weight.dtype
        )

    def convert(self, module: Any) -> nn.Module:
        if self._is_cpu and type(module) in ACTIVATIONS:
            return self._activation(ACTIVATIONS[type(module)])
        converted = super().convert(module)
        if is_recurrent(module):
            return self._recurrent(converted)
        if self._is_cpu and type(module).__name__.endswith("RMSNorm"):
            return self._one_call_norm(converted) or converted
        return converted

    def _recurrent(self, layer: nn.Module) -> nn.Module:
        if PackedLayer.fits(layer) and has_kernels(self.device.type, self._loader.dtype):
            from .compiled_recurrence import CompiledLayer  # imports only where the kernels compile

            return Function(CompiledLayer(layer))
        self.is_batch_invariant = False  # transformers sums a prompt by blocks, and a decode step by step
        return Function(lambda hidden_states, **_: current_pass.get().recurrence.run(layer, hidden_states))

    def _activation(self, kind: str) -> nn.Module:
        pointwise = self._loader.pointwise
        in_place = partial(pointwise.swish, slope=1.0) if kind == "silu" else pointwise.gelu_tanh
        return Function(lambda rows: in_place(rows.clone(memory_format=torch.contiguous_format)))

    def _one_call_norm(self, norm: Any) -> nn.Module | None:
        """Each architecture has a norm class of its own, so a trial shows whether it is the usual one."""
        weight = getattr(norm, "weight", None)
        epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
        takes_rows_only = len(inspect.signature(norm.forward).parameters) == 1
        if weight is None or weight.ndim != 1 or not epsilon or not takes_rows_only:
            return None
        noise = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0))
        trial = noise * torch.tensor([[1], [epsilon**0.5]])
        for scale in (weight, 1 + weight):  # Gemma stores the difference from one
            if torch.allclose(norm(trial), torch.rms_norm(trial, scale.shape, scale, epsilon), 1e-5, 1e-6):
                return Function(partial(self._loader.pointwise.norm, weight=scale, epsilon=epsilon), weight)
        return None
