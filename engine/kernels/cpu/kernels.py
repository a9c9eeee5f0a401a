"""The kernels. Each gives its threads one row at a time, or one row's group of heads.

In a page, a layer's keys are [kv_heads, page_size, width], as are its values, so a head's part is one block.
"""

from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from .compiler import for_each, inlined, inlined_exactly, kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Cache = tuple[Floats, int, int, int]  # the pages, where a layer's keys and values begin, and its KV heads

KEYS_AT_ONCE = 4  # so that a query, or a sum of values, is loaded once for several of them

_ROWS, _HEADS, _CACHE = "f4[:, ::1]", "f4[:, :, ::1]", "Tuple((f4[:, ::1], i8, i8, i8))"
_ROUNDER = float32(1.5 * 2**23)  # a float this large has no fraction, and its low bits are an integer's
_LOG2_E, _LN2_HIGH, _LN2_LOW = float32(1 / np.log(2)), float32(355 / 512), float32(np.log(2) - 355 / 512)
_SERIES = tuple(float32(1 / factorial) for factorial in (5040, 720, 120, 24, 6, 2, 1, 1))
_EXP_LIMIT = float32(60)
_GELU_LINEAR, _GELU_CUBIC = float32(np.sqrt(8 / np.pi)), float32(0.044715 * np.sqrt(8 / np.pi))


@inlined_exactly
def _exp(x: Any) -> Any:
    """Within a bit or two of libm's exp, but it vectorises: e^x = 2^whole * e^rest."""
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else x
    x = _EXP_LIMIT if x > _EXP_LIMIT else x
    shifted = float32(x * _LOG2_E + _ROUNDER)
    whole = shifted - _ROUNDER
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    total = float32(0)
    for coefficient in _SERIES:
        total = total * rest + coefficient
    return total * np.int32((shifted.view(np.int32) + 127) << 23).view(np.float32)


@inlined
def _norm_row(row: int, rows: Floats, weight: Floats, epsilon: float32, output: Floats) -> None:
    squares = float32(0)
    for i in range(len(weight)):
        squares += rows[row, i] * rows[row, i]
    scale = float32(1) / np.sqrt(squares / float32(len(weight)) + epsilon)
    for i in range(len(weight)):
        output[row, i] = rows[row, i] * scale * weight[i]


@kernel(f"{_ROWS}, f4[::1], f4, {_ROWS}")
def norm(rows: Floats, weight: Floats, epsilon: float, output: Floats) -> None:
    for_each(_norm_row, len(rows), (rows, weight, epsilon, output))


@inlined
def _gate_row(row: int, gate_up: Floats, output: Floats) -> None:
    width = output.shape[1]
    gates, ups = gate_up[row, :width], gate_up[row, width:]
    for i in range(width):
        output[row, i] = gates[i] * ups[i] / (float32(1) + _exp(-gates[i]))


@kernel(f"{_ROWS}, {_ROWS}")
def gate(gate_up: Floats, output: Floats) -> None:
    for_each(_gate_row, len(output), (gate_up, output))


@inlined
def _gelu_tanh_row(row: int, rows: Floats) -> None:
    for i in range(rows.shape[1]):
        x = rows[row, i]
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        rows[row, i] = x / (float32(1) + _exp(-x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))


@kernel(_ROWS)
def gelu_tanh(rows: Floats) -> None:
    for_each(_gelu_tanh_row, len(rows), (rows,))


@inlined
def _rotate(head: Floats, rotation: Floats, output: Floats) -> None:
    for pair in range(len(head) // 2):
        real, imaginary = head[2 * pair], head[2 * pair + 1]
        cos, sin = rotation[2 * pair], rotation[2 * pair + 1]
        output[2 * pair] = real * cos - imaginary * sin
        output[2 * pair + 1] = real * sin + imaginary * cos


@inlined
def _rope_and_store_row(
    row: int,
    heads: Floats,
    rotation: Floats,
    pages: Integers,
    offsets: Integers,
    cache: Cache,
    page_size: int,
    queries: Floats,
) -> None:
    storage, keys_start, values_start, num_kv_heads = cache
    num_heads, width = queries.shape[1], queries.shape[2]
    for head in range(num_heads):
        _rotate(heads[row, head], rotation[row, 0], queries[row, head])
    for head in range(num_kv_heads):
        page, at = storage[pages[row]], (head * page_size + offsets[row]) * width
        _rotate(heads[row, num_heads + head], rotation[row, 0], page[keys_start + at :])
        value, slot = heads[row, num_heads + num_kv_heads + head], page[values_start + at :]
        for i in range(len(value)):
            slot[i] = value[i]


@kernel(f"{_HEADS}, {_HEADS}, i8[::1], i8[::1], {_CACHE}, i8, {_HEADS}")
def rope_and_store(
    heads: Floats,
    rotation: Floats,
    pages: Integers,
    offsets: Integers,
    cache: Cache,
    page_size: int,
    queries: Floats,
) -> None:
    for_each(_rope_and_store_row, len(heads), (heads, rotation, pages, offsets, cache, page_size, queries))


@inlined
def _four_slots(block: Floats, slot: int, width: int) -> tuple[Floats, Floats, Floats, Floats]:
    at = slot * width
    return block[at:], block[at + width :], block[at + 2 * width :], block[at + 3 * width :]


@inlined
def _score(query: Floats, keys: Floats, count: int, scores: Floats) -> None:
    for group in range(-(-count // KEYS_AT_ONCE)):
        slot = KEYS_AT_ONCE * group
        a = b = c = d = float32(0)
        first, second, third, fourth = _four_slots(keys, slot, len(query))
        for i in range(len(query)):
            a += query[i] * first[i]
            b += query[i] * second[i]
            c += query[i] * third[i]
            d += query[i] * fourth[i]
        scores[slot], scores[slot + 1], scores[slot + 2], scores[slot + 3] = a, b, c, d


@inlined
def _add_weighted(weights: Floats, values: Floats, count: int, total: Floats) -> None:
    for group in range(-(-count // KEYS_AT_ONCE)):
        slot = KEYS_AT_ONCE * group
        a, b, c, d = weights[slot], weights[slot + 1], weights[slot + 2], weights[slot + 3]
        first, second, third, fourth = _four_slots(values, slot, len(total))
        for i in range(len(total)):
            total[i] += a * first[i] + b * second[i] + c * third[i] + d * fourth[i]


@inlined
def _attend_head(
    query: Floats,
    cache: Cache,
    kv_head: int,
    pages: Integers,
    start: int,
    stop: int,
    scale: float32,
    weights: Floats,
    result: Floats,
) -> None:
    """Online softmax, page by page: when a higher score turns up, the sums so far are scaled down."""
    storage, keys_start, values_start, _ = cache
    page_size = len(weights)
    keys_start += kv_head * page_size * len(query)
    values_start += kv_head * page_size * len(result)
    peak, total = float32(-np.inf), float32(0)
    for i in range(len(result)):
        result[i] = 0
    for number in range(start // page_size, (stop - 1) // page_size + 1):
        first, count = max(start - number * page_size, 0), min(stop - number * page_size, page_size)
        _score(query, storage[pages[number]][keys_start:], count, weights)
        old_peak = peak
        for slot in range(first, count):
            peak = max(peak, weights[slot])
        rescale = _exp((old_peak - peak) * scale)
        total *= rescale
        for i in range(len(result)):
            result[i] *= rescale
        for slot in range(page_size):
            weight = _exp((weights[slot] - peak) * scale)
            weight = weight if (first <= slot) & (slot < count) else float32(0)
            weights[slot] = weight
            total += weight
        _add_weighted(weights, storage[pages[number]][values_start:], count, result)
    for i in range(len(result)):
        result[i] /= total


@inlined
def _attend_group(
    item: int,
    queries: Floats,
    cache: Cache,
    pages: Integers,
    lookups: Integers,
    window: int,
    scale: float32,
    scratch: Floats,
    output: Floats,
) -> None:
    num_kv_heads = cache[3]
    lookup, kv_head = lookups[item // num_kv_heads], item % num_kv_heads
    row, own_pages, stop = lookup[0], pages[lookup[1] :], lookup[2]
    start = max(0, stop - window) if window else 0
    group_size = queries.shape[1] // num_kv_heads
    for head in range(kv_head * group_size, (kv_head + 1) * group_size):
        _attend_head(
            queries[row, head],
            cache,
            kv_head,
            own_pages,
            start,
            stop,
            scale,
            scratch[item],
            output[row, head],
        )


@kernel(f"{_HEADS}, {_CACHE}, i8[::1], i8[:, ::1], i8, f4, {_ROWS}, {_HEADS}")
def attend(
    queries: Floats,
    cache: Cache,
    pages: Integers,
    lookups: Integers,
    window: int,
    scale: float,
    scratch: Floats,
    output: Floats,
) -> None:
    """A lookup is a row of `queries`, where its page numbers begin in `pages`, and how many keys it has.

    `scratch` is at least [lookups * kv_heads, page_size].
    """
    for_each(
        _attend_group,
        len(lookups) * cache[3],
        (queries, cache, pages, lookups, window, scale, scratch, output),
    )
