"""Runs a hybrid model's recurrent layers on a packed row, where each sequence goes on from its own state.

transformers' layers take a batch of equal lengths. So decodes go through together, and each prompt alone.
"""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...device.forward_batch import Segment
from ...kernels.kv_pool import KVPool
from ...kernels.state_pages import StatePages
from ...planning.recurrence import LayerState, StateShapes

_MAX_DECODES = 32  # in one call, which makes several copies of their states


class _Call(NamedTuple):
    num_sequences: int
    num_rows: int  # of them all
    states: StatePages | None  # None at a sequence's start
    next_states: StatePages


class RecurrentStep:
    def __init__(self, layers: list[StateShapes], pool: KVPool, segments: list[Segment]) -> None:
        self._layers = iter(layers)
        self._start = 0  # where in a state the next layer's numbers begin
        self._calls = [
            _Call(
                len(batch),
                sum(each.stop - each.start for each in batch),
                StatePages(pool, [each.state for each in batch]) if batch[0].start else None,
                StatePages(pool, [each.next_state for each in batch]),
            )
            for batch in (_batches(segments) if layers else ())
        ]

    def run(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """The next recurrent layer's output. Both it and `hidden` are [1, rows, hidden_size]."""
        places = {}
        for name, shape in next(self._layers).items():
            places[name] = self._start, shape
            self._start += math.prod(shape)
        inputs = hidden[0].split([call.num_rows for call in self._calls])
        outputs = [_run(layer, call, rows, places) for call, rows in zip(self._calls, inputs, strict=True)]
        return torch.cat(outputs)[None]


def _run(
    layer: nn.Module, call: _Call, rows: Tensor, places: dict[str, tuple[int, tuple[int, ...]]]
) -> Tensor:
    state = LayerState({})
    if call.states:
        for name, (start, shape) in places.items():
            state.tensors[name] = call.states.read(start, math.prod(shape)).unflatten(1, shape)
    output: Tensor = layer(rows.unflatten(0, (call.num_sequences, -1)), cache=state)
    for name, (start, _) in places.items():
        call.next_states.write(start, state.tensors[name])
    return output.flatten(0, 1)


def _batches(segments: list[Segment]) -> list[list[Segment]]:
    """In the order of their rows. The scheduler puts decodes side by side."""
    batches = []
    for are_decodes, neighbours in groupby(segments, lambda each: each.stop - 1 == each.start > 0):
        run, size = list(neighbours), _MAX_DECODES if are_decodes else 1
        batches += [run[at : at + size] for at in range(0, len(run), size)]
    return batches
