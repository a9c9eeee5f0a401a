"""The inner loop of every matrix product, in linear layers and in attention, written in LLVM's vectors.

Each result is one chain of multiply-adds, in the order of its terms. Vectors run across a row's columns,
never along a sum. So its bits cannot depend on the other rows, on the threads or on the vectors' width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from . import amx
from .compiler import CACHE_LINE, Floats, call, prefetch
from .elements import BFLOAT16, BFLOATS, FLOAT16, PAIR, Elements
from .processor import HAS_AMX, HAS_AVX512

PANEL = 32  # columns that one call multiplies: a cache line of 16-bit weights
# Each row of a tile has two vectors of sums. They take 16 of AVX-512's 32 registers, or 12 of AVX2's 16.
TILE_ROWS, _LANES = (8, 16) if HAS_AVX512 else (6, 8)
ONE_PASS_ROWS = TILE_ROWS if HAS_AVX512 else 2  # so many have registers for a whole panel's sums
ABREAST = 3  # panels whose sums for one row fit in AVX2's registers

_FLOAT, _WORD, _SIZE = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()


class _Matrix(NamedTuple):
    data: Any
    row_bytes: Any


@intrinsic
def _multiply_add(typing: Any, left: Any, right: Any, addend: Any, output: Any, ahead: Any) -> Any:
    """`multiply_add(left, right, addend, output, ahead)` sets `output` to `addend + left @ right`.

    It takes the first PANEL columns of the last three, whose rows must be contiguous. An `addend` of one
    row serves all. Meanwhile it fetches, from the address `ahead`, as many bytes as it reads of `right`.
    `left` is float32, unless both it and `right` are pairs of bfloat16 along the sum. Those come in
    multiples of `amx.STEP`.
    """
    is_tiled = HAS_AMX and right.dtype == PAIR
    writer = amx.TileWriter if is_tiled else partial(_Writer, element=right.dtype)
    return _call_written("multiply_add", writer, left, right, addend, output)


@intrinsic
def _multiply_abreast(typing: Any, left: Any, right: Any, addend: Any, output: Any, gap: Any) -> Any:
    """The same for one row and ABREAST whole panels, each `gap` panels after the last. `right` is the first.

    A core reads several streams from memory faster than one.
    """
    writer = partial(_AbreastWriter, element=right.dtype)
    return _call_written("multiply_abreast", writer, left, right, addend, output)


_Product = Callable[[Elements, Elements, Floats, Floats, int], None]
multiply_add, multiply_abreast = cast(_Product, _multiply_add), cast(_Product, _multiply_abreast)


def _call_written(stem: str, writer: Callable[[Any], Any], *kinds: Any) -> Any:
    """Calls a function that `writer` writes, once for each module and type of `right`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        arrays = [context.make_array(kind)(context, builder, values[at]) for at, kind in enumerate(kinds)]
        arguments = [*cgutils.unpack_tuple(builder, arrays[0].shape), builder.inttoptr(values[4], _BYTES)]
        for array in arrays:
            is_one_row = builder.icmp_signed("==", builder.extract_value(array.shape, 0), _SIZE(1))
            row_bytes = builder.select(is_one_row, _SIZE(0), builder.extract_value(array.strides, 0))
            arguments += builder.bitcast(array.data, _BYTES), row_bytes
        name = f"{stem}_{kinds[1].dtype}"
        if name not in builder.module.globals:
            signature = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
            function = ir.Function(builder.module, signature, name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            writer(function).write()
        builder.call(builder.module.globals[name], arguments)

    return types.void(*kinds, types.intp), generate


class _Writer:
    """Writes the function's body for one type of `right`."""

    def __init__(self, function: Any, element: Any) -> None:
        self._code = ir.IRBuilder(function.append_basic_block())
        self._element, self._itemsize = element, element.bitwidth // 8
        self._vector = ir.VectorType(_FLOAT, _LANES)
        self._num_rows, self._depth, ahead, *rest = function.args
        self._left, self._right, self._addend, self._output = map(_Matrix, rest[::2], rest[1::2])
        self._ahead = cgutils.alloca_once_value(self._code, ahead)

    def write(self) -> None:
        code = self._code
        num_tiles = code.udiv(code.add(self._num_rows, _SIZE(TILE_ROWS - 1)), _SIZE(TILE_ROWS))
        with cgutils.for_range_slice(code, _SIZE(0), self._num_rows, _SIZE(TILE_ROWS)) as (first_row, _):
            rows_left = code.sub(self._num_rows, first_row)
            for height in range(1, TILE_ROWS + 1):
                comparison = "==" if height < TILE_ROWS else ">="
                with code.if_then(code.icmp_signed(comparison, rows_left, _SIZE(height))):
                    width = PANEL if height <= ONE_PASS_ROWS else 2 * _LANES
                    fetch_bytes = code.udiv(code.add(num_tiles, _SIZE(width * self._itemsize - 1)), num_tiles)
                    rows = [code.add(first_row, _SIZE(row)) for row in range(height)]
                    with cgutils.for_range_slice(code, _SIZE(0), _SIZE(PANEL), _SIZE(width)) as (column, _):
                        pairs = [code.add(column, _SIZE(at)) for at in range(0, width, 2 * _LANES)]
                        self._tile(rows, pairs, fetch_bytes)
        code.ret_void()

    def _tile(self, rows: list[Any], pairs: list[Any], fetch_bytes: Any) -> None:
        """`pairs` has the first column of each two vectors."""
        code = self._code
        sums = {
            (row, pair): [cgutils.alloca_once_value(code, each) for each in self._load_sums(row, pair)]
            for row in rows
            for pair in pairs
        }
        with cgutils.for_range(code, self._depth) as loop:
            if fetch_bytes is not None:
                num_lines = -(-len(pairs) * 2 * _LANES * self._itemsize // CACHE_LINE)
                prefetch(code, self._ahead, num_lines, fetch_bytes)
            terms = {pair: self._load_right(loop.index, pair) for pair in pairs}
            for row in rows:
                number = code.load(self._address(self._left, row, loop.index, _FLOAT))
                alone = code.insert_element(self._vector(ir.Undefined), number, _WORD(0))
                factor = self._shuffle(alone, alone, [0] * _LANES)
                for pair in pairs:
                    for total, term in zip(sums[row, pair], terms[pair], strict=True):
                        code.store(self._add_product(code.load(total), factor, term), total)
        for (row, pair), totals in sums.items():
            self._store_sums(row, pair, *map(code.load, totals))

    def _add_product(self, total: Any, factor: Any, term: Any) -> Any:
        code = self._code
        if self._element != PAIR:
            return call(code, f"llvm.fmuladd.v{_LANES}f32", self._vector, factor, term, total)
        pairs = code.bitcast(term, BFLOATS), code.bitcast(factor, BFLOATS)
        return call(code, "llvm.x86.avx512bf16.dpbf16ps.512", self._vector, total, *pairs)

    def _load_right(self, row: Any, column: Any) -> list[Any]:
        """For bfloat16, the even columns and the odd ones, which a shift and a mask set apart."""
        code = self._code
        if self._element == BFLOAT16:
            words = ir.VectorType(_WORD, _LANES)
            both = code.load(self._address(self._right, row, column, words, 2), align=2)
            halves = code.shl(both, words([16] * _LANES)), code.and_(both, words([-(2**16)] * _LANES))
            return [code.bitcast(half, self._vector) for half in halves]
        stored = ir.VectorType(ir.HalfType(), _LANES) if self._element == FLOAT16 else self._vector
        first = self._address(self._right, row, column, stored, self._itemsize)
        vectors = [code.load(code.gep(first, [_SIZE(at)]), align=self._itemsize) for at in range(2)]
        return [code.fpext(each, self._vector) for each in vectors]

    def _load_sums(self, row: Any, column: Any) -> list[Any]:
        """In the order of `_load_right`."""
        first = self._address(self._addend, row, column, self._vector)
        low, high = (self._code.load(self._code.gep(first, [_SIZE(at)]), align=4) for at in range(2))
        if self._element != BFLOAT16:
            return [low, high]
        return [self._shuffle(low, high, list(range(parity, 2 * _LANES, 2))) for parity in range(2)]

    def _store_sums(self, row: Any, column: Any, first: Any, second: Any) -> None:
        order = list(range(2 * _LANES))
        if self._element == BFLOAT16:
            order = [at // 2 + at % 2 * _LANES for at in order]
        both = self._shuffle(first, second, order)
        self._code.store(both, self._address(self._output, row, column, both.type), align=4)

    def _shuffle(self, first: Any, second: Any, order: list[int]) -> Any:
        return self._code.shuffle_vector(first, second, ir.VectorType(_WORD, len(order))(order))

    def _address(self, matrix: _Matrix, row: Any, column: Any, pointee: Any, itemsize: int = 4) -> Any:
        code = self._code
        offset = code.add(code.mul(row, matrix.row_bytes), code.mul(column, _SIZE(itemsize)))
        return code.bitcast(code.gep(matrix.data, [offset]), pointee.as_pointer())


class _AbreastWriter(_Writer):
    def write(self) -> None:
        code = self._code
        gap = code.ptrtoint(code.load(self._ahead), _SIZE)  # it comes in that argument's place
        self._places = {}  # for a column of the sums, where its weights begin
        for panel in range(ABREAST):
            column = code.mul(gap, _SIZE(panel * PANEL))
            for at in map(_SIZE, range(0, PANEL, 2 * _LANES)):
                self._places[code.add(column, at)] = code.add(code.mul(column, self._depth), at)
        # The processor's own prefetcher follows these streams best when left alone.
        self._tile([_SIZE(0)], list(self._places), fetch_bytes=None)
        code.ret_void()

    def _load_right(self, row: Any, column: Any) -> list[Any]:
        return super()._load_right(row, self._places[column])
