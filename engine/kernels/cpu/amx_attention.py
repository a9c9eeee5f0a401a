"""Paged attention on AMX, for a bfloat16 cache whose heads are whole panels wide.

It goes as `attention_kernel.py` does, but rounds the queries and the softmax's weights to bfloat16. AMX
multiplies pairs along a sum, so a thread first copies each block of keys and values into that order.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import float32

from .amx import ROWS, STEP
from .amx_softmax import exponentiate
from .attention_kernel import BLOCK, PARAMETERS, add_block, begin_tile, cap, end_tile
from .compiler import Floats, Integers, for_each_in_turn, inlined_exactly, kernel_by_dtype, on_stack, prefetch
from .elements import Elements, narrowed
from .microkernel import PANEL, multiply_add


@intrinsic
def _pair_up(typing: Any, first: Any, second: Any, pairs: Any, ahead: Any) -> Any:
    """`pair_up(first, second, pairs, ahead)` interleaves the first PANEL numbers of two contiguous rows.

    Meanwhile it fetches as many bytes from the address `ahead`.
    """
    kinds = first, second, pairs

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        starts = [
            context.make_array(kind)(context, builder, values[at]).data for at, kind in enumerate(kinds)
        ]
        row = ir.VectorType(ir.IntType(16), PANEL).as_pointer()
        rows = [builder.load(builder.bitcast(start, row), align=2) for start in starts[:2]]
        order = [at // 2 + at % 2 * PANEL for at in range(2 * PANEL)]
        both = builder.shuffle_vector(*rows, ir.VectorType(ir.IntType(32), len(order))(order))
        builder.store(both, builder.bitcast(starts[2], both.type.as_pointer()), align=4)
        address = builder.inttoptr(values[3], cgutils.voidptr_t)
        prefetch(builder, cgutils.alloca_once_value(builder, address), 2, cgutils.intp_t(0))

    return types.void(*kinds, types.intp), generate


pair_up = cast(Callable[[Elements, Elements, Elements, int], None], _pair_up)


@inlined_exactly
def _pair_keys(keys: Elements, ahead: int, pairs: Elements) -> None:
    """`keys` is [head_dim, slots]."""
    for i in range(len(pairs)):
        pair_up(keys[2 * i], keys[2 * i + 1], pairs[i], ahead + 4 * PANEL * i)


@inlined_exactly
def _pair_values(
    values: Elements, first: int, stop: int, zeros: Elements, ahead: int, pairs: Elements
) -> None:
    """`values` is [slots, value_dim]. Zeros stand for those outside `first` to `stop`, which may be NaN."""
    for slot in range(0, PANEL, 2):
        even = values[slot] if first <= slot < stop else zeros
        odd = values[slot + 1] if first <= slot + 1 < stop else zeros
        for column in range(0, values.shape[1], PANEL):
            pair_up(even[column:], odd[column:], pairs[slot // 2, column:], ahead)
            ahead += 4 * PANEL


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

    scaled, zeros = on_stack(np.uint32, count, head_dim // 2), on_stack(np.float32, 1, value_dim)
    states, sums = on_stack(np.float32, count, 2), on_stack(np.float32, count, value_dim)
    # Rows that are a power of two apart would evict each other from the nearest cache.
    scores, weights = on_stack(np.float32, ROWS, BLOCK + STEP), on_stack(np.uint32, ROWS, BLOCK // 2 + STEP)
    key_pairs = on_stack(np.uint32, BLOCK // PANEL * head_dim // 2, PANEL)
    value_pairs = on_stack(np.uint32, BLOCK // 2, value_dim + STEP)
    zeros[0, :] = 0
    seen, first_head = visible[first_row:stop_row], kv_head * group
    start, stop = begin_tile(seen, sinks[first_head : first_head + group], states, sums)
    for query in range(count):
        given = queries[first_row + query // group, first_head + query % group]
        halves = scaled[query].view(np.uint16)
        for i in range(head_dim):
            halves[i] = narrowed(given[i] * scale, halves)

    for base in range(start - start % BLOCK, stop, BLOCK):
        low, high = max(start - base, 0), min(stop - base, BLOCK)
        left, right = low - low % PANEL, high + -high % PANEL
        for at in range(left, right, PANEL):
            page, slot = own_pages[(base + at) // page_size], (base + at) % page_size
            following = own_pages[min(base + at + PANEL, stop - 1) // page_size]
            some_pairs = key_pairs[at // PANEL * head_dim // 2 :][: head_dim // 2]
            _pair_keys(keys[page, kv_head, :, slot:], keys[following, kv_head].ctypes.data, some_pairs)
            some_values, ahead = values[page, kv_head, slot:], values[following, kv_head].ctypes.data
            _pair_values(
                some_values, low - at, high - at, zeros[0].view(np.uint16), ahead, value_pairs[at // 2 :]
            )

        for top in range(0, count, ROWS):
            rows, ahead = slice(top, min(top + ROWS, count)), value_pairs.ctypes.data
            for at in range(left, right, PANEL):
                multiply_add(
                    scaled[rows], key_pairs[at // PANEL * head_dim // 2 :], zeros, scores[:, at:], ahead
                )
            for query in range(top, rows.stop):
                first, last = seen[query // group, 0] - base - left, seen[query // group, 1] - base - left
                own = scores[query - top, left:right]
                cap(own, soft_cap)
                peak, total = exponentiate(own, first, last, states[query, 0], weights[query - top])
                add_block(peak, total, states[query], sums[query])
            some_weights = weights[: rows.stop - top, : (right - left) // 2]
            for column in range(0, value_dim, PANEL):
                some_sums = sums[rows, column:]
                multiply_add(some_weights, value_pairs[left // 2 :, column:], some_sums, some_sums, ahead)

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
    arguments = queries, keys, values, pages, tiles, visible, sinks, scale, soft_cap, output
    for_each_in_turn(_attend_tile, len(tiles) * keys.shape[1], arguments)
