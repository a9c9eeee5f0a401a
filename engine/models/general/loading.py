"""Loads a transformers model's weights into a copy of it, whose costliest modules are ours."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu import has_kernels
from ...kernels.linear import Linear
from ...planning.module_copy import Function, ModuleCopier
from ...planning.recurrence import PackedLayer, is_recurrent
from ..loader import WeightLoader
from .attention import NAME, current_pass
from .experts import PackedExperts


class LoadingCopier(ModuleCopier):
    def __init__(self, checkpoint: Any, loader: WeightLoader) -> None:
        super().__init__(NAME, loader.device, loader.dtype)
        self._loader = loader
        self._stored_dtype = checkpoint.get_input_embeddings().weight.dtype
        self._tables: dict[Tensor, Tensor] = {}

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight in self._tables and bias is None and self.device.type != "cpu":
            return self._loader.tied_linear(self._tables[weight])
        return self._loader.linear(weight, bias)

    def table(self, weight: Tensor) -> Tensor:
        # A step reads only a few rows, so on a CPU a table can stay in the checkpoint's precision.
        self._tables[weight] = self._loader.tensor(
            weight, weight.dtype if self.device.type == "cpu" else None
        )
        return self._tables[weight]

    def experts(self, module: Any) -> nn.Module:
        if self.device.type != "cpu":
            return self.grouped_experts(module)
        activations = self.clone(
            module, lambda each: (self.placeholder if each.ndim > 2 else self.tensor)(each)
        )
        return PackedExperts(module, activations, self._loader)

    def grouped_experts(self, module: Any) -> nn.Module:
        """transformers' own grouped matrix products."""
        experts: Any = self.clone(module, self.tensor)
        experts.config._experts_implementation = "grouped_mm"
        grouped: nn.Module = experts
        return grouped

    def tensor(self, weight: Tensor) -> Tensor:
        # Beside half-precision weights, a model keeps in float32 those that rounding would spoil.
        is_kept = not weight.is_floating_point() or weight.itemsize > self._stored_dtype.itemsize
        return self._loader.tensor(weight, weight.dtype if is_kept else None)

    def convert(self, module: Any) -> nn.Module:
        converted = super().convert(module)
        if is_recurrent(module):
            return self._recurrent(converted)
        if type(module).__name__.endswith("RMSNorm") and self.dtype == torch.float32:
            return self._one_call_norm(converted) or converted
        return converted

    def _recurrent(self, layer: nn.Module) -> nn.Module:
        if PackedLayer.fits(layer) and has_kernels(self.device.type, self._loader.dtype):
            from .compiled_recurrence import CompiledLayer  # imports only where the kernels compile

            return Function(CompiledLayer(layer))
        return Function(lambda hidden_states, **_: current_pass.get().recurrence.run(layer, hidden_states))

    def _one_call_norm(self, norm: Any) -> nn.Module | None:
        """Each architecture has a norm class of its own, so a trial shows whether it is the usual one."""
        weight = getattr(norm, "weight", None)
        epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
        if (
            weight is None
            or weight.ndim != 1
            or not epsilon
            or len(inspect.signature(norm.forward).parameters) > 1
        ):
            return None
        noise = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0))
        trial = (noise * torch.tensor([[1], [epsilon**0.5]])).to(self.device)
        for scale in (weight, 1 + weight):  # Gemma stores the difference from one
            if torch.allclose(norm(trial), torch.rms_norm(trial, scale.shape, scale, epsilon), 1e-5, 1e-6):
                return self._norm(scale, epsilon)
        return None

    def _norm(self, scale: Tensor, epsilon: float) -> nn.Module:
        norm = self._loader.pointwise.norm

        def normalise(rows: Tensor) -> Tensor:
            return norm(rows.reshape(-1, len(scale)).contiguous(), scale, epsilon).view(rows.shape)

        return Function(normalise, self.placeholder(scale))
