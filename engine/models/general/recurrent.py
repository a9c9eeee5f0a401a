"""Runs a hybrid model's recurrent layers on a packed row, where each sequence goes on from its own state.

transformers' layers take a batch of equal lengths. So decodes go through together, and each prompt alone.
`compiled_recurrence.py` has a faster way for the commonest layers on a CPU.
"""

import math
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...device.forward_batch import Segment
from ...kernels.kv_pool import KVPool
from ...kernels.state_pages import StatePages
from ...planning.recurrence import LayerState, StateShapes

Places = dict[str, tuple[int, tuple[int, ...]]]  # the start and shape of each of a layer's tensors in a state
_Integers = NDArray[np.int64]

_MAX_DECODES = 32  # in one call, which makes several copies of their states


class _Call(NamedTuple):
    num_sequences: int
    num_rows: int  # of them all
    states: StatePages | None  # None at a sequence's start
    next_states: StatePages


class RecurrentStep:
    def __init__(self, layers: list[StateShapes], pool: KVPool, segments: list[Segment]) -> None:
        self._layers, self._pool, self._segments = iter(layers), pool, segments
        self._start = 0  # where in a state the next layer's numbers begin

    def next_layer(self) -> Places:
        places = {}
        for name, shape in next(self._layers).items():
            places[name] = self._start, shape
            self._start += math.prod(shape)
        return places

    def run(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """The next recurrent layer's output. Both it and `hidden` are [1, rows, hidden_size]."""
        places, inputs = self.next_layer(), hidden[0].split([call.num_rows for call in self._calls])
        outputs = [_run(layer, call, rows, places) for call, rows in zip(self._calls, inputs, strict=True)]
        return torch.cat(outputs)[None]

    @cached_property
    def arrays(self) -> tuple[NDArray[np.float32], _Integers, _Integers, _Integers]:
        """The step as the CPU's kernels take it, which check no index."""
        segments, storage = self._segments, self._pool.storage.view(torch.float32).numpy()
        lengths = np.array([each.stop - each.start for each in segments])
        table = np.stack([lengths.cumsum() - lengths, lengths, [each.start > 0 for each in segments]], axis=1)
        pages = np.array(
            [[each.state for each in segments], [each.next_state for each in segments]], np.int64
        )
        assert pages.size, "the sequences have no pages for their state"
        return storage, table, pages[0], pages[1]

    @cached_property
    def _calls(self) -> list[_Call]:
        return [
            _Call(
                len(batch),
                sum(each.stop - each.start for each in batch),
                StatePages(self._pool, [each.state for each in batch]) if batch[0].start else None,
                StatePages(self._pool, [each.next_state for each in batch]),
            )
            for batch in _batches(self._segments)
        ]


def _run(layer: nn.Module, call: _Call, rows: Tensor, places: Places) -> Tensor:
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
