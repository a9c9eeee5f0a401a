"""A linear layer's product. Weights are [panels, inputs, PANEL], so a thread reads them in one stream."""

import numpy as np

from . import amx
from .compiler import CACHE_LINE, Floats, for_each, inlined, kernel_by_dtype
from .elements import Elements, narrowed
from .microkernel import ABREAST, ONE_PASS_ROWS, PANEL, TILE_ROWS, multiply_abreast, multiply_add
from .processor import HAS_AMX, HAS_AVX512

# A block of so many rows and inputs stays in a core's own cache while the weights pass.
BLOCK_ROWS, _BLOCK_DEPTH = 256 if HAS_AMX else 16 * TILE_ROWS, 1024
PASS_ROWS = amx.ROWS if HAS_AMX else TILE_ROWS  # so many rows take one pass over a panel
_STREAMED_ROWS, _NEAR_BYTES = amx.ROWS if HAS_AMX else ONE_PASS_ROWS, 4096


@inlined
def fetch_distance(num_rows: int, panels: Elements) -> int:
    """Many rows pass over a panel several times, which leaves time to fetch the whole of the next one."""
    return _NEAR_BYTES if num_rows <= _STREAMED_ROWS else panels.strides[0]


@inlined
def _multiply_panel(
    item: int, rows: Elements, panels: Elements, low: int, high: int, bias: Floats, output: Floats
) -> None:
    block, panel = item // len(panels), item % len(panels)
    # Blocks differ by a pass at most, so that the threads end together.
    num_passes, num_blocks = -(-len(rows) // PASS_ROWS), -(-len(rows) // BLOCK_ROWS)
    first = block * num_passes // num_blocks * PASS_ROWS
    stop = (block + 1) * num_passes // num_blocks * PASS_ROWS
    weights, column = panels[panel, low:high], panel * PANEL
    ahead = weights.ctypes.data + fetch_distance(len(rows), panels)
    sums = output[first:stop, column:]
    multiply_add(rows[first:stop, low:high], weights, sums if low else bias[:, column:], sums, ahead)


@inlined
def _multiply(rows: Elements, panels: Elements, bias: Floats, output: Floats) -> None:
    """A later block of inputs goes on from the sums of the one before, so blocks change no bit."""
    depth, count = panels.shape[1], -(-len(rows) // BLOCK_ROWS) * len(panels)
    num_blocks = 1 if len(rows) <= PASS_ROWS else -(-depth // _BLOCK_DEPTH)
    step = -(-depth // (num_blocks * amx.STEP)) * amx.STEP
    for low in range(0, depth, step):
        for_each(_multiply_panel, count, (rows, panels, low, min(low + step, depth), bias, output))


@inlined
def _multiply_lone_row(item: int, row: Floats, panels: Elements, bias: Floats, output: Floats) -> None:
    gap = len(panels) // ABREAST
    if item < gap:
        multiply_abreast(row, panels[item], bias[:, item * PANEL :], output[:, item * PANEL :], gap)
    else:  # the panels that are left over
        for panel in range(gap * ABREAST, len(panels)):
            _multiply_panel(panel, row, panels, 0, panels.shape[1], bias, output)


@kernel_by_dtype("f4[:, ::1], {}[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply(rows: Floats, panels: Elements, bias: Floats, output: Floats) -> None:
    """`bias` is one row. It and `output` have PANEL columns for each panel."""
    if len(rows) == 1 and not HAS_AVX512:  # the gain has been measured only with AVX2
        for_each(_multiply_lone_row, -(-len(panels) // ABREAST), (rows, panels, bias, output))
    else:
        _multiply(rows, panels, bias, output)


@inlined
def _round_row(row: int, rows: Floats, room: Elements, start: int) -> None:
    given, halves = rows[row], room[row, start:].view(np.uint16)
    for i in range(len(given)):
        halves[i] = narrowed(given[i], halves)
    halves[len(given) :] = 0


@inlined
def round_rows(rows: Floats, room: Elements) -> int:
    """Writes them as pairs into `room`, from the column that it returns. That starts a cache line."""
    start = -np.int64(room.ctypes.data) % CACHE_LINE // room.itemsize
    for_each(_round_row, len(rows), (rows, room, start))
    return int(start)


@kernel_by_dtype("f4[:, ::1], u4[:, ::1], u4[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply_pairs(rows: Floats, room: Elements, panels: Elements, bias: Floats, output: Floats) -> None:
    """The same by the processor's bfloat16 instructions."""
    _multiply(room[:, round_rows(rows, room) :], panels, bias, output)


@kernel_by_dtype("{}[:, :], {}[:, :, ::1]")
def pack(weight: Elements, panels: Elements) -> None:
    """A cache line of each row at a time, which is several times quicker than torch's transposed copy."""
    panels[-1] = 0
    for panel in range(len(panels)):
        for low in range(0, weight.shape[1], 16):
            rows, packed = weight[panel * PANEL : (panel + 1) * PANEL, low : low + 16], panels[panel, low:]
            for row in range(len(rows)):
                for i in range(rows.shape[1]):
                    packed[i, row] = rows[row, i]
