"""Finds a hybrid model's recurrent layers, and stands in for transformers' cache inside them.

Gated delta networks, Mamba-2 mixers and short convolutions all get their state from a cache object and hand
the next one back to it. That is all that the engine knows of them.
"""

import inspect

import torch
from torch import Tensor, nn

StateShapes = dict[str, tuple[int, ...]]  # of one layer's tensors for one sequence, by name


def is_recurrent(module: nn.Module) -> bool:
    """Each such layer has a convolution, and needs no input but the hidden states and the cache."""
    if not any(isinstance(child, nn.Conv1d) for child in module.children()):
        return False
    parameters = list(inspect.signature(module.forward).parameters)
    return parameters == ["hidden_states", "cache", "attention_mask", "kwargs"]


class LayerState:
    """The part of transformers' `Cache` that such a layer calls. It changes no tensor in place."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """Each is [sequences, ...]. Sequences that are only starting have none."""
        self.tensors = tensors

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # otherwise a decode would write into the convolution's state

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(f"convolution {state_idx}")

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, *, conv_kernel_size: int, state_idx: int = 0
    ) -> Tensor:
        """`inputs` are [sequences, channels, tokens]. Gives them with the earlier ones that they need."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1)
        joined = torch.cat([earlier.to(inputs.dtype), inputs], dim=2)
        self.tensors[f"convolution {state_idx}"] = joined[..., inputs.shape[2] :]
        return joined

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0  # besides the last

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(f"recurrence {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors[f"recurrence {state_idx}"] = state
        return state
