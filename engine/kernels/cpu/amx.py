"""The microkernel for pairs of bfloat16 numbers on Intel's AMX, whose registers are tiles of 16 rows.

An instruction adds STEP pairs to each sum of a tile, in a fixed order, and no row affects another. So a
row has the same bits in any batch, provided that even a lone row is multiplied here.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .compiler import CACHE_LINE, call, prefetch

STEP = 16  # pairs in a row of a tile; a product's depth must be a multiple of it
_HEIGHT = 16
ROWS = 2 * _HEIGHT  # multiplied at once

_BYTE, _SIZE, _VOID = ir.IntType(8), ir.IntType(64), ir.VoidType()
_CONFIG = ir.VectorType(_SIZE, 8)
# The eight registers hold two by two tiles of sums, two of the left matrix and two of the right one.
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
_LINES_PER_STEP = len(_RIGHT) * STEP


class TileWriter:
    """Writes the body of `microkernel.multiply_add`."""

    def __init__(self, function: Any) -> None:
        self._code = code = ir.IRBuilder(function.append_basic_block())
        self._num_rows, self._depth, ahead, *rest = function.args
        self._left, self._right, self._addend, self._output = zip(rest[::2], rest[1::2], strict=True)
        self._ahead = cgutils.alloca_once_value(code, ahead)
        self._config = cgutils.alloca_once(code, _CONFIG)

    def write(self) -> None:
        code = self._code
        num_passes = code.udiv(code.add(self._num_rows, _SIZE(ROWS - 1)), _SIZE(ROWS))
        num_lines = code.udiv(code.add(num_passes, _SIZE(_LINES_PER_STEP - 1)), self._at_least_1(num_passes))
        with cgutils.for_range_slice(code, _SIZE(0), self._num_rows, _SIZE(ROWS)) as (row, _):
            rows_left = code.sub(self._num_rows, row)
            self._configure(rows_left, self._at_least_1(code.sub(rows_left, _SIZE(_HEIGHT))))
            with code.if_else(code.icmp_signed(">", rows_left, _SIZE(_HEIGHT))) as (tall, short):
                with tall:
                    self._multiply([row, code.add(row, _SIZE(_HEIGHT))], num_lines)
                with short:
                    self._multiply([row], num_lines)
        code.ret_void()

    def _configure(self, *num_rows: Any) -> None:
        """Loading a configuration drains the unit, so the one that is there is kept if it fits."""
        code = self._code
        heights = _SIZE(sum(STEP << 8 * tile for tile in _RIGHT))  # a byte for each register
        for count, sums, left in zip(num_rows, _SUMS, _LEFT, strict=True):
            height = code.select(code.icmp_signed("<", count, _SIZE(_HEIGHT)), count, _SIZE(_HEIGHT))
            heights = code.add(heights, code.mul(height, _SIZE(sum(1 << 8 * tile for tile in (*sums, left)))))
        palette, widths = 1, sum(CACHE_LINE << 16 * tile for tile in range(4))
        wanted = code.insert_element(_CONFIG([palette, 0, widths, widths, 0, 0, 0, 0]), heights, _SIZE(6))
        call(code, "llvm.x86.sttilecfg", _VOID, self._config)
        differences = code.bitcast(code.icmp_signed("!=", code.load(self._config), wanted), _BYTE)
        with code.if_then(code.icmp_signed("!=", differences, _BYTE(0))):
            code.store(wanted, self._config)
            call(code, "llvm.x86.ldtilecfg", _VOID, self._config)

    def _multiply(self, rows: list[Any], num_lines: Any) -> None:
        """`rows` has the first row of one or two tiles."""
        code, halves = self._code, [_SIZE(0), _SIZE(STEP)]
        sums = [(_SUMS[i][j], row, half) for i, row in enumerate(rows) for j, half in enumerate(halves)]
        for tile, row, half in sums:
            self._move("tileloadd64", tile, self._addend, row, half)
        with cgutils.for_range_slice(code, _SIZE(0), self._depth, _SIZE(STEP)) as (at, _):
            for i, row in enumerate(rows):
                self._move("tileloadd64", _LEFT[i], self._left, row, at)
                for j, half in enumerate(halves):
                    if i == 0:
                        self._move("tileloadd64", _RIGHT[j], self._right, at, half)
                    call(code, "llvm.x86.tdpbf16ps", _VOID, *map(_BYTE, (_SUMS[i][j], _LEFT[i], _RIGHT[j])))
            with cgutils.for_range(code, num_lines):
                prefetch(code, self._ahead, 1, _SIZE(CACHE_LINE))
        for tile, row, half in sums:
            self._move("tilestored64", tile, self._output, row, half)

    def _move(self, instruction: str, tile: int, matrix: tuple[Any, Any], row: Any, column: Any) -> None:
        code, (data, row_bytes) = self._code, matrix
        address = code.gep(data, [code.add(code.mul(row, row_bytes), code.mul(column, _SIZE(4)))])
        call(code, f"llvm.x86.{instruction}", _VOID, _BYTE(tile), address, row_bytes)

    def _at_least_1(self, number: Any) -> Any:
        return self._code.select(self._code.icmp_signed(">", number, _SIZE(1)), number, _SIZE(1))
