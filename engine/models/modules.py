"""Loads transformers' own modules in place, for the parts of a model that we do not rewrite."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, QuickGELUActivation, SiLUActivation

from .loader import WeightLoader

# torch rounds these differently at the end of a thread's share, so their bits would follow the threads.
_SWISH_SLOPES = {nn.SiLU: 1.0, SiLUActivation: 1.0, QuickGELUActivation: 1.702}


class _LoadedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, loader: WeightLoader) -> None:
        super().__init__()
        self._linear = loader.linear(linear.weight, linear.bias)
        self.weight = torch.empty(0, dtype=loader.dtype, device=loader.device)  # some towers read its dtype

    def forward(self, rows: Tensor) -> Tensor:
        return self._linear(rows.reshape(-1, rows.shape[-1])).view(*rows.shape[:-1], -1)


class _Activation(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def load_module(module: nn.Module, loader: WeightLoader, skip: nn.Module | None = None) -> int:
    """Moves it to the device and gives it our linear kernels. Returns how many weights it has."""
    # On a CPU only the products gain from 16 bits, so the rows between them stay in float32.
    num_weights, dtype = 0, torch.float32 if loader.device.type == "cpu" else loader.dtype
    for name, parameter in list(module.named_parameters(recurse=False)):
        num_weights += parameter.numel()
        setattr(module, name, nn.Parameter(loader.tensor(parameter, dtype), requires_grad=False))
    for name, buffer in module.named_buffers(recurse=False):
        # Rotary frequencies must stay in float32.
        module._buffers[name] = buffer.to(loader.device, copy=True)
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            num_weights += child.weight.numel()
            setattr(module, name, _LoadedLinear(child, loader))
        elif type(child) is GELUTanh:
            setattr(module, name, _Activation(loader.pointwise.gelu_tanh))
        elif slope := _SWISH_SLOPES.get(type(child)):
            setattr(module, name, _Activation(partial(loader.pointwise.swish, slope=slope)))
        elif child is not skip:
            num_weights += load_module(child, loader, skip)
    return num_weights
