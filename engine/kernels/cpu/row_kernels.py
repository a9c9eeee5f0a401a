"""Kernels that treat each row alone. A thread takes whole rows, so their place in a batch changes no bit."""

from typing import Any

import numpy as np
from numpy import float32

from .compiler import Floats, Integers, for_each, inlined, inlined_exactly, kernel, kernel_by_dtype
from .elements import Elements, narrowed

_ROWS, _HEADS = "f4[:, ::1]", "f4[:, :, ::1]"
_ROUNDER = float32(1.5 * 2**23)  # a float this large has no fraction, and its low bits are an integer's
_LOG2_E, _LN2_HIGH, _LN2_LOW = float32(1 / np.log(2)), float32(355 / 512), float32(np.log(2) - 355 / 512)
_SERIES = tuple(float32(1 / factorial) for factorial in (5040, 720, 120, 24, 6, 2, 1, 1))
_EXP_LIMIT = float32(60)


@inlined_exactly
def exp(x: Any) -> Any:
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
def _norm_row(
    row: int, rows: Floats, update: Floats, weight: Floats, epsilon: float32, output: Floats
) -> None:
    if len(update):
        for i in range(len(weight)):
            rows[row, i] += update[row, i]
    squares = float32(0)
    for i in range(len(weight)):
        squares += rows[row, i] * rows[row, i]
    scale = float32(1) / np.sqrt(squares / float32(len(weight)) + epsilon)
    for i in range(len(weight)):
        output[row, i] = rows[row, i] * scale * weight[i]


@kernel(f"{_ROWS}, {_ROWS}, f4[::1], f4, {_ROWS}")
def norm(rows: Floats, update: Floats, weight: Floats, epsilon: float, output: Floats) -> None:
    """First adds `update` to `rows`, unless it is empty."""
    for_each(_norm_row, len(rows), (rows, update, weight, epsilon, output))


@inlined_exactly
def _gate_row(row: int, gate_up: Floats, output: Floats) -> None:
    width = output.shape[1]
    gates, ups = gate_up[row, :width], gate_up[row, width:]
    for i in range(width):
        output[row, i] = gates[i] * ups[i] / (float32(1) + exp(-gates[i]))


@kernel(f"{_ROWS}, {_ROWS}")
def gate(gate_up: Floats, output: Floats) -> None:
    for_each(_gate_row, len(output), (gate_up, output))


@inlined_exactly
def _swish_row(row: int, rows: Floats, linear: float32, cubic: float32) -> None:
    for i in range(rows.shape[1]):
        x = rows[row, i]
        rows[row, i] = x / (float32(1) + exp(-x * (linear + cubic * x * x)))


@kernel(f"{_ROWS}, f4, f4")
def swish(rows: Floats, linear: float, cubic: float) -> None:
    """Multiplies each x by the logistic function of `linear * x + cubic * x**3`."""
    for_each(_swish_row, len(rows), (rows, linear, cubic))


@inlined_exactly
def _rope_and_store_row(
    row: int,
    heads: Floats,
    rotation: Floats,
    pages: Integers,
    offsets: Integers,
    keys: Elements,
    values: Elements,
    queries: Floats,
) -> None:
    num_heads, num_kv_heads, head_dim = queries.shape[1], keys.shape[1], heads.shape[2]
    page, slot, angles = pages[row], offsets[row], rotation[row, 0]
    for head in range(num_heads + num_kv_heads):
        given = heads[row, head]
        for pair in range(head_dim // 2):
            real, imaginary = given[2 * pair], given[2 * pair + 1]
            cos, sin = angles[2 * pair], angles[2 * pair + 1]
            given[2 * pair], given[2 * pair + 1] = real * cos - imaginary * sin, real * sin + imaginary * cos
    for head in range(num_heads):
        for i in range(head_dim):
            queries[row, head, i] = heads[row, head, i]
    for head in range(num_kv_heads):
        for i in range(head_dim):
            keys[page, head, i, slot] = narrowed(heads[row, num_heads + head, i], keys)
        for i in range(head_dim):
            values[page, head, slot, i] = narrowed(heads[row, num_heads + num_kv_heads + head, i], values)


@kernel_by_dtype(f"{_HEADS}, {_HEADS}, i8[::1], i8[::1], {{}}[:, :, :, :], {{}}[:, :, :, :], {_HEADS}")
def rope_and_store(
    heads: Floats,
    rotation: Floats,
    pages: Integers,
    offsets: Integers,
    keys: Elements,
    values: Elements,
    queries: Floats,
) -> None:
    """Overwrites `heads`. The cache is laid out as `attention_kernel.py` says."""
    for_each(_rope_and_store_row, len(heads), (heads, rotation, pages, offsets, keys, values, queries))
