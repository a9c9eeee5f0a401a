"""The products of all of a layer's experts in one parallel call, and the sum of each token's results."""

from .compiler import (
    Floats,
    Integers,
    for_each,
    for_each_in_turn,
    inlined,
    inlined_exactly,
    kernel,
    kernel_by_dtype,
)
from .elements import Elements
from .linear_kernel import BLOCK_ROWS, fetch_distance, round_rows
from .microkernel import PANEL, multiply_add

_RUN = 8  # a thread takes so many panels at a time, since experts differ in their numbers of rows


@inlined
def _multiply_run(
    item: int, rows: Elements, offsets: Integers, panels: Elements, bias: Floats, output: Floats
) -> None:
    num_panels = output.shape[1] // PANEL
    num_runs = -(-num_panels // _RUN)
    expert, first_panel = item // num_runs, item % num_runs * _RUN
    for first in range(offsets[expert], offsets[expert + 1], BLOCK_ROWS):
        stop = min(first + BLOCK_ROWS, offsets[expert + 1])
        for panel in range(first_panel, min(first_panel + _RUN, num_panels)):
            index = expert * num_panels + panel
            weights, sums = panels[index], output[first:stop, panel * PANEL :]
            ahead = weights.ctypes.data + fetch_distance(stop - first, panels)
            multiply_add(rows[first:stop, : len(weights)], weights, bias[:, index * PANEL :], sums, ahead)


@inlined
def _multiply(rows: Elements, offsets: Integers, panels: Elements, bias: Floats, output: Floats) -> None:
    count = (len(offsets) - 1) * -(-output.shape[1] // (PANEL * _RUN))
    for_each_in_turn(_multiply_run, count, (rows, offsets, panels, bias, output))


@kernel_by_dtype("f4[:, ::1], i8[::1], {}[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply(rows: Floats, offsets: Integers, panels: Elements, bias: Floats, output: Floats) -> None:
    """Expert n has the rows from `offsets[n]` to `offsets[n + 1]`, and the nth part of the panels."""
    _multiply(rows, offsets, panels, bias, output)


@kernel_by_dtype("f4[:, ::1], u4[:, ::1], i8[::1], u4[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply_pairs(
    rows: Floats, room: Elements, offsets: Integers, panels: Elements, bias: Floats, output: Floats
) -> None:
    _multiply(room[:, round_rows(rows, room) :], offsets, panels, bias, output)


@inlined_exactly
def _mix_row(token: int, results: Floats, places: Integers, weights: Floats, output: Floats) -> None:
    total = output[token]
    for choice in range(places.shape[1]):
        result, weight = results[places[token, choice]], weights[token, choice]
        for i in range(len(total)):
            total[i] += weight * result[i]


@kernel("f4[:, ::1], i8[:, ::1], f4[:, ::1], f4[:, ::1]")
def mix(results: Floats, places: Integers, weights: Floats, output: Floats) -> None:
    """Adds each token's weighted results to its row of `output`. `places` says which they are."""
    for_each(_mix_row, len(output), (results, places, weights, output))
