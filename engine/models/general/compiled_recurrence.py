"""On a CPU, a layer of a short convolution and a gated delta rule takes the whole packed row at once.

The layer's own code runs, with our kernels in place of those two functions.
"""

from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...kernels.cpu import recurrence_kernel
from ...kernels.cpu.elements import floats_of, tensor_of
from ...kernels.cpu.pointwise import CompiledPointwise
from ...planning.recurrence import PackedLayer, convolution_name, recurrence_name
from .attention import current_pass
from .recurrent import Places


class CompiledLayer(PackedLayer):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._places: Places = {}
        self._taps = {
            child: floats_of(child.weight[:, 0].T)
            for child in layer.children()
            if isinstance(child, nn.Conv1d)
        }

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        self._places = current_pass.get().recurrence.next_layer()
        return super().__call__(hidden_states)

    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None, state_idx: int) -> Tensor:
        rows = floats_of(inputs[0].T)
        output = np.zeros_like(rows)
        if conv1d.bias is not None:
            output += floats_of(conv1d.bias)
        recurrence_kernel.convolve(
            self._states(convolution_name(state_idx)), rows, self._taps[conv1d], output
        )
        result = tensor_of(output, inputs.dtype)
        if activation:
            result = (
                CompiledPointwise().swish(result, 1) if activation == "silu" else ACT2FN[activation](result)
            )
        return result.T[None]

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        queries, keys, values, log_decays, rates = (
            floats_of(each[0]) for each in (query, key, value, g, beta)
        )
        output = np.empty_like(values)
        recurrence_kernel.delta_rule(
            self._states(recurrence_name(0)), queries, keys, values, log_decays, rates, output
        )
        return tensor_of(output, query.dtype)[None]

    def _states(self, name: str) -> recurrence_kernel.States:
        return *current_pass.get().recurrence.arrays, self._places[name][0]
