"""A linear layer's product. Weights are [panels, inputs, PANEL], so a thread reads them in one stream."""

import numpy as np

from .compiler import Floats, for_each, inlined, kernel_by_dtype
from .elements import Elements, narrowed
from .microkernel import PANEL, TILE_ROWS, multiply_add

# A block of so many rows and inputs stays in a core's own cache while the weights pass.
BLOCK_ROWS, _BLOCK_DEPTH = 16 * TILE_ROWS, 1024
NEAR_BYTES = 4096


@inlined
def _multiply_panel(
    item: int, rows: Elements, panels: Elements, low: int, high: int, bias: Floats, output: Floats
) -> None:
    block, panel = item // len(panels), item % len(panels)
    # Blocks differ by a tile at most, so that the threads end together.
    num_tiles, num_blocks = -(-len(rows) // TILE_ROWS), -(-len(rows) // BLOCK_ROWS)
    first = block * num_tiles // num_blocks * TILE_ROWS
    stop = (block + 1) * num_tiles // num_blocks * TILE_ROWS
    weights, column = panels[panel, low:high], panel * PANEL
    # Many rows pass over a panel several times, which leaves time to fetch the whole of the next one.
    ahead = weights.ctypes.data + (NEAR_BYTES if num_tiles == 1 else panels.strides[0])
    sums = output[first:stop, column:]
    multiply_add(rows[first:stop, low:high], weights, sums if low else bias[:, column:], sums, ahead)


@inlined
def _multiply(rows: Elements, panels: Elements, bias: Floats, output: Floats) -> None:
    """A later block of inputs goes on from the sums of the one before, so blocks change no bit."""
    depth, count = panels.shape[1], -(-len(rows) // BLOCK_ROWS) * len(panels)
    num_blocks = 1 if len(rows) <= TILE_ROWS else -(-depth // _BLOCK_DEPTH)
    for block in range(num_blocks):
        low, high = block * depth // num_blocks, (block + 1) * depth // num_blocks
        for_each(_multiply_panel, count, (rows, panels, low, high, bias, output))


@kernel_by_dtype("f4[:, ::1], {}[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply(rows: Floats, panels: Elements, bias: Floats, output: Floats) -> None:
    """`bias` is one row. It and `output` have PANEL columns for each panel."""
    _multiply(rows, panels, bias, output)


@inlined
def round_row(row: int, rows: Floats, pairs: Elements) -> None:
    given, rounded = rows[row], pairs[row].view(np.uint16)
    rounded[-1] = 0  # pads an odd row
    for i in range(len(given)):
        rounded[i] = narrowed(given[i], rounded)


@kernel_by_dtype("f4[:, ::1], u4[:, ::1], u4[:, :, ::1], f4[:, ::1], f4[:, ::1]")
def multiply_pairs(rows: Floats, pairs: Elements, panels: Elements, bias: Floats, output: Floats) -> None:
    """The same by the processor's bfloat16 instruction. `pairs` is room for the rows, once rounded."""
    for_each(round_row, len(rows), (rows, pairs))
    _multiply(pairs, panels, bias, output)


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
