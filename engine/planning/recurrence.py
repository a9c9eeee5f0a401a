"""Finds a hybrid model's recurrent layers, and stands in for transformers' cache inside them.

Gated delta networks, Mamba-2 mixers and short convolutions all get their state from a cache object and hand
the next one back to it. `LayerState` serves any of them that way. `PackedLayer` is a faster way for some.
"""

import inspect
from abc import ABC, abstractmethod
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

StateShapes = dict[str, tuple[int, ...]]  # of one layer's tensors for one sequence, by name

_CONVOLUTION, _DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"


def is_recurrent(module: nn.Module) -> bool:
    """Each such layer has a convolution, and needs no input but the hidden states and the cache."""
    if not any(isinstance(child, nn.Conv1d) for child in module.children()):
        return False
    parameters = list(inspect.signature(module.forward).parameters)
    return parameters == ["hidden_states", "cache", "attention_mask", "kwargs"]


def convolution_name(index: int) -> str:
    return f"convolution {index}"


def recurrence_name(index: int) -> str:
    return f"recurrence {index}"


class LayerState:
    """The part of transformers' `Cache` that such a layer calls. It changes no tensor in place."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """Each is [sequences, ...]. Sequences that are only starting have none."""
        self.tensors = tensors

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # otherwise a decode would write into the convolution's state

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(convolution_name(state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, *, conv_kernel_size: int, state_idx: int = 0
    ) -> Tensor:
        """`inputs` are [sequences, channels, tokens]. Gives them with the earlier ones that they need."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1)
        joined = torch.cat([earlier.to(inputs.dtype), inputs], dim=2)
        self.tensors[convolution_name(state_idx)] = joined[..., inputs.shape[2] :]
        return joined

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0  # besides the last

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(recurrence_name(state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors[recurrence_name(state_idx)] = state
        return state


class PackedLayer(ABC):
    """Runs a layer's own `forward` with no cache, and these methods for the functions that mix tokens."""

    def __init__(self, layer: nn.Module) -> None:
        forward = inspect.unwrap(type(layer).forward)
        names = forward.__globals__ | {_CONVOLUTION: self._convolve, _DELTA_RULE: self._delta_rule}
        self._forward = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
        self._layer = layer

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        """Whether it has no other recurrence. Each of the others has the weight `A_log` or asks the cache."""
        names = inspect.unwrap(type(layer).forward).__code__.co_names
        has_recurrence = hasattr(layer, "A_log") or "get_recurrent_state" in names
        return _CONVOLUTION in names and (_DELTA_RULE in names or not has_recurrence)

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        output: Tensor = self._forward(self._layer, hidden_states)
        return output

    @abstractmethod
    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None, state_idx: int) -> Tensor:
        """Takes and gives [1, channels, rows]."""

    @abstractmethod
    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """All are [1, rows, heads, ...]. `g` is the logarithm of the state's decay, and `beta` its rate."""

    def _convolve(
        self, conv1d: nn.Conv1d, inputs: Tensor, *_: Any, activation: str | None = None, state_idx: int = 0
    ) -> Tensor:
        return self.convolve(conv1d, inputs, activation, state_idx)

    def _delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        assert options["use_qk_l2norm_in_kernel"]
        return self.delta_rule(query, key, value, g, beta), None


class TracedLayer(PackedLayer):
    """Only notes the shapes of the state, which are those that `LayerState` would hold."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.shapes: StateShapes = {}

    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None, state_idx: int) -> Tensor:
        self.shapes[convolution_name(state_idx)] = inputs.shape[1], conv1d.kernel_size[0] - 1
        return ACT2FN[activation](inputs) if activation else inputs

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        self.shapes[recurrence_name(0)] = value.shape[2], key.shape[3], value.shape[3]
        return value
