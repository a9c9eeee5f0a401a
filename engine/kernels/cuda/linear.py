"""A matrix product in Triton whose every row has the same bits in any batch.

cuBLAS picks tiles, and whether to split each sum, by the number of rows. This kernel has one tile, and one
program computes each sum from start to end.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..linear import Linear, LinearKernel

_ROWS, _COLUMNS, _DEPTH = 64, 64, 64
_BAND_TILES = 16  # programs go down so many tiles of rows before the next columns, to share the L2 cache


def _invariant_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    num_outputs, num_inputs = weight.shape
    assert weight.is_contiguous()

    def multiply(rows: Tensor) -> Tensor:
        output = rows.new_empty(len(rows), num_outputs)
        _multiply[(triton.cdiv(len(rows), _ROWS) * triton.cdiv(num_outputs, _COLUMNS),)](
            output,
            rows.contiguous(),
            weight,
            bias,
            len(rows),
            NUM_OUTPUTS=num_outputs,
            NUM_INPUTS=num_inputs,
            ROWS=_ROWS,
            COLUMNS=_COLUMNS,
            DEPTH=_DEPTH,
            BAND_TILES=_BAND_TILES,
            num_warps=4,
            num_stages=4,
        )
        return output

    # It compiles now, since a vision tower's layers may first run in the middle of serving.
    multiply(weight.new_zeros(1, num_inputs))
    return multiply


INVARIANT = LinearKernel("triton-invariant", _invariant_linear, is_batch_invariant=True)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    num_rows: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND_TILES: tl.constexpr,
) -> None:
    band_size = BAND_TILES * ((NUM_OUTPUTS + COLUMNS - 1) // COLUMNS)
    first_tile = tl.program_id(0) // band_size * BAND_TILES
    height = tl.minimum((num_rows + ROWS - 1) // ROWS - first_tile, BAND_TILES)
    place = tl.program_id(0) % band_size
    rows = (first_tile + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for start in range(0, NUM_INPUTS, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        left_mask = (rows < num_rows) & (terms[None, :] < NUM_INPUTS)
        right_mask = (columns < NUM_OUTPUTS) & (terms[:, None] < NUM_INPUTS)
        left = tl.load(inputs + rows * NUM_INPUTS + terms[None, :], mask=left_mask, other=0.0)
        right = tl.load(weight + columns * NUM_INPUTS + terms[:, None], mask=right_mask, other=0.0)
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < NUM_OUTPUTS, other=0.0).to(tl.float32)
    mask = (rows < num_rows) & (columns < NUM_OUTPUTS)
    tl.store(output + rows * NUM_OUTPUTS + columns, total.to(output.dtype.element_ty), mask=mask)
