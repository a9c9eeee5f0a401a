"""Paged attention, for prompts and decodes alike.

A thread takes a tile: a few consecutive rows of one sequence, with all the query heads of one key head.
Keys go in blocks that begin at fixed positions, through an online softmax. A key that a row does not see
has the weight zero, which changes no sum. So a row's bits do not depend on the other rows of its tile.

Keys are [pages, kv_heads, head_dim, page_size], and values [pages, kv_heads, page_size, value_dim].
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import float32

from .compiler import Floats, Integers, for_each_in_turn, inlined, inlined_exactly, kernel_by_dtype, on_stack
from .elements import Elements
from .microkernel import PANEL, multiply_add
from .row_kernels import exp

BLOCK = 8 * PANEL
PARAMETERS = (
    "f4[:, :, ::1], {}[:, :, :, :], {}[:, :, :, :], i8[::1], i8[:, ::1], i8[:, ::1], f4[::1], f4, f4, "
    "f4[:, :, ::1]"
)
_NOTHING = float32(-np.inf)


@intrinsic
def _larger(typing: Any, first: Any, second: Any) -> Any:
    """Unlike `max`, it vectorises. It may pass over a NaN, which then shows in that score's own weight."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        signature = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        maximum = cgutils.get_or_insert_function(builder.module, signature, "llvm.maxnum.f32")
        return builder.call(maximum, values, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


larger = cast(Callable[[Any, Any], Any], _larger)


@inlined_exactly
def _weight(below_peak: Any) -> Any:
    return float32(0) if below_peak < float32(-60) else exp(below_peak)


@inlined_exactly
def cap(scores: Floats, soft_cap: float32) -> None:
    if soft_cap:
        for i in range(len(scores)):
            scores[i] = soft_cap - (soft_cap + soft_cap) / (
                exp(float32(2) * scores[i] / soft_cap) + float32(1)
            )


@inlined_exactly
def add_block(peak: float32, total: float32, state: Floats, sums: Floats) -> None:
    """`state` is a row's peak score and its total weight so far. A higher peak shrinks what came before."""
    if peak != state[0]:
        rescale = _weight(state[0] - peak)
        state[0], state[1] = peak, state[1] * rescale
        for i in range(len(sums)):
            sums[i] *= rescale
    state[1] += total


@inlined
def _weigh(scores: Floats, first: int, stop: int, soft_cap: float32, state: Floats, sums: Floats) -> None:
    """Turn one row's scores `first` to `stop` into weights."""
    whole = scores[first - first % PANEL : stop + -stop % PANEL]
    cap(whole, soft_cap)
    whole[: first % PANEL] = _NOTHING
    whole[len(whole) - -stop % PANEL :] = _NOTHING
    peak, total = state[0], float32(0)
    for i in range(len(whole)):
        peak = larger(peak, whole[i])
    for i in range(len(whole)):
        whole[i] = _weight(whole[i] - peak)
        total += whole[i]
    add_block(peak, total, state, sums)


@inlined_exactly
def begin_tile(visible: Integers, sinks: Floats, states: Floats, sums: Floats) -> tuple[int, int]:
    """Returns the first key that any of its rows sees, and the one after the last."""
    start, stop = visible[0, 0], visible[0, 1]
    for row in range(len(visible)):
        start, stop = min(start, visible[row, 0]), max(stop, visible[row, 1])
    for query in range(len(states)):
        states[query, 0], states[query, 1] = sinks[query % len(sinks)], 1
        sums[query, :] = 0
    return start, stop


@inlined_exactly
def end_tile(states: Floats, sums: Floats, first_head: int, output: Floats) -> None:
    group = len(states) // len(output)
    for query in range(len(states)):
        own, total = output[query // group, first_head + query % group], states[query, 1]
        for i in range(len(own)):
            own[i] = sums[query, i] / total


@inlined_exactly
def _add_values(weights: Floats, values: Elements, sums: Floats, ahead: int, last_columns: Elements) -> None:
    value_dim = values.shape[1]
    for column in range(0, value_dim, PANEL):
        some_values, own = values[:, column:], sums[:, column:]
        if value_dim - column < PANEL:  # a whole panel would reach past the pool's end
            for slot in range(weights.shape[1]):
                for i in range(PANEL):
                    last_columns[slot, i] = some_values[slot, min(i, value_dim - column - 1)]
            some_values = last_columns
        multiply_add(weights, some_values, own, own, ahead + column * PANEL * values.itemsize)


@inlined_exactly
def _attend_tile(
    item: int,
    queries: Floats,
    keys: Elements,
    values: Elements,
    pages: Integers,
    tiles: Integers,
    visible: Integers,
    sinks: Floats,
    scale: float32,
    soft_cap: float32,
    output: Floats,
) -> None:
    _, num_kv_heads, head_dim, page_size = keys.shape
    tile, kv_head, value_dim = item % len(tiles), item // len(tiles), values.shape[3]
    first_row, stop_row, own_pages = tiles[tile, 0], tiles[tile, 1], pages[tiles[tile, 2] :]
    group = queries.shape[1] // num_kv_heads
    count = (stop_row - first_row) * group

    scaled, scores = on_stack(np.float32, count, head_dim), on_stack(np.float32, count, BLOCK)
    states, sums = on_stack(np.float32, count, 2), on_stack(np.float32, count, value_dim + -value_dim % PANEL)
    zeros, last_columns = on_stack(np.float32, 1, PANEL), on_stack(values.dtype, PANEL, PANEL)
    zeros[0, :] = 0
    seen, first_head = visible[first_row:stop_row], kv_head * group
    start, stop = begin_tile(seen, sinks[first_head : first_head + group], states, sums)
    for query in range(count):
        for i in range(head_dim):
            scaled[query, i] = queries[first_row + query // group, first_head + query % group, i] * scale

    for base in range(start - start % BLOCK, stop, BLOCK):
        low, high = max(start, base), min(stop, base + BLOCK)
        for at in range(low - low % PANEL, high, PANEL):
            if at + PANEL < high:
                ahead = keys[own_pages[(at + PANEL) // page_size], kv_head].ctypes.data
            else:
                ahead = values[own_pages[low // page_size], kv_head].ctypes.data
            some_keys = keys[own_pages[at // page_size], kv_head, :, at % page_size :]
            multiply_add(scaled, some_keys, zeros, scores[:, at - base :], ahead)

        for query in range(count):
            row, weights = query // group, scores[query]
            first = min(max(seen[row, 0], low), high) - base
            last = max(min(seen[row, 1], high) - base, first)
            if first < last:
                _weigh(weights, first, last, soft_cap, states[query], sums[query])
            weights[low - base : first] = 0
            weights[last : high - base] = 0

        for at in range(low - low % PANEL, high, PANEL):
            following = own_pages[min(at + PANEL, stop - 1) // page_size]
            ahead = (values if at + PANEL < high else keys)[following, kv_head].ctypes.data
            first, last = max(at, low), min(at + PANEL, high)
            some_values = values[own_pages[at // page_size], kv_head, first % page_size :]
            _add_values(scores[:, first - base : last - base], some_values, sums, ahead, last_columns)

    end_tile(states, sums, first_head, output[first_row:stop_row])


@kernel_by_dtype(PARAMETERS)
def attend(
    queries: Floats,
    keys: Elements,
    values: Elements,
    pages: Integers,
    tiles: Integers,
    visible: Integers,
    sinks: Floats,
    scale: float,
    soft_cap: float,
    output: Floats,
) -> None:
    """A tile is its first row, the row after its last, and where its sequence's numbers begin in `pages`.

    `visible` has each row's first key, and the key after its last. A head with no sink has -inf for one.
    """
    arguments = queries, keys, values, pages, tiles, visible, sinks, scale, soft_cap, output
    for_each_in_turn(_attend_tile, len(tiles) * keys.shape[1], arguments)
