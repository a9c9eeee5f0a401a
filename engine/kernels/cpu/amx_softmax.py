"""The softmax between AMX's products, in LLVM's vectors. Left to Numba it takes longer than they do."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .compiler import Floats, call
from .elements import BFLOATS, Elements

_LANES = 16
_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, _LANES), ir.VectorType(_WORD, _LANES)
# The Taylor series of 2^x, whose error within a half of zero is far below bfloat16's.
_SERIES = [math.log(2) ** power / math.factorial(power) for power in (4, 3, 2, 1, 0)]
_LEAST_POWER = -100  # below it come denormal numbers, which are slow


@intrinsic
def _exponentiate(typing: Any, scores: Any, first: Any, stop: Any, peak: Any, weights: Any) -> Any:
    """`exponentiate(scores, first, stop, peak, weights)` returns the new peak, and the sum of the weights.

    A weight is e^(score - new peak) from `first` to `stop`, and zero elsewhere. They are stored as pairs.
    The number of scores is a multiple of 32.
    """
    signature = types.UniTuple(types.float32, 2)(scores, types.int32, types.int32, types.float32, weights)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        given = context.make_array(scores)(context, builder, values[0])
        output = context.make_array(weights)(context, builder, values[4])
        row = _Row(builder, given, *values[1:3])
        new_peak = row.peak(values[3])
        total = row.exponentiate(new_peak, builder.bitcast(output.data, BFLOATS.as_pointer()))
        return context.make_tuple(builder, signature.return_type, [new_peak, total])

    return signature, generate


exponentiate = cast(Callable[[Floats, int, int, Any, Elements], tuple[Any, Any]], _exponentiate)


class _Row:
    def __init__(self, code: Any, scores: Any, first: Any, stop: Any) -> None:
        self._code, self._first, self._num_seen = code, first, code.sub(stop, first)
        self._scores = code.bitcast(scores.data, _FLOATS.as_pointer())
        self._num_steps = code.udiv(code.trunc(scores.nitems, _WORD), _WORD(2 * _LANES))

    def peak(self, earlier: Any) -> Any:
        """It passes over a NaN, which then shows in that score's own weight."""
        code = self._code
        peaks = [cgutils.alloca_once_value(code, self._spread(earlier)) for _ in range(2)]
        with self._steps() as (_, halves):
            for peak, (scores, is_seen) in zip(peaks, halves, strict=True):
                is_higher = code.and_(is_seen, code.fcmp_ordered(">", scores, code.load(peak)))
                code.store(code.select(is_higher, scores, code.load(peak)), peak)
        return self._reduce(peaks, lambda a, b: code.select(code.fcmp_ordered(">", a, b), a, b))

    def exponentiate(self, peak: Any, weights: Any) -> Any:
        code, peaks = self._code, self._spread(peak)
        totals = [cgutils.alloca_once_value(code, _constant(0)) for _ in range(2)]
        with self._steps() as (step, halves):
            both = []
            for total, (scores, is_seen) in zip(totals, halves, strict=True):
                both.append(code.select(is_seen, self._exp(code.fsub(scores, peaks)), _constant(0)))
                code.store(code.fadd(code.load(total), both[-1]), total)
            rounded = call(code, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, *reversed(both))
            code.store(rounded, code.gep(weights, [step]), align=4)
        return self._reduce(totals, code.fadd)

    @contextmanager
    def _steps(self) -> Iterator[tuple[Any, list[tuple[Any, Any]]]]:
        """Two vectors of scores at a time, each with the mask of those that are seen."""
        code, halves = self._code, []
        with cgutils.for_range(code, self._num_steps) as loop:
            for half in range(2):
                index = code.add(code.mul(loop.index, _WORD(2)), _WORD(half))
                start = self._spread(code.sub(code.mul(index, _WORD(_LANES)), self._first))
                places = code.add(start, _WORDS(list(range(_LANES))))
                is_seen = code.icmp_unsigned("<", places, self._spread(self._num_seen))
                halves.append((code.load(code.gep(self._scores, [index]), align=4), is_seen))
            yield loop.index, halves

    def _exp(self, exponent: Any) -> Any:
        code, least = self._code, _constant(_LEAST_POWER)
        power = code.fmul(exponent, _constant(math.log2(math.e)))
        power = code.select(code.fcmp_ordered("<", power, least), least, power)
        whole = call(code, "llvm.rint.v16f32", _FLOATS, power)
        rest, total = code.fsub(power, whole), _constant(_SERIES[0])
        for coefficient in _SERIES[1:]:
            total = call(code, "llvm.fma.v16f32", _FLOATS, total, rest, _constant(coefficient))
        unmasked = total, ir.IntType(_LANES)(-1), _WORD(4)  # all lanes, rounded as usual
        return call(code, "llvm.x86.avx512.mask.scalef.ps.512", _FLOATS, total, whole, *unmasked)

    def _reduce(self, two: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
        vector = combine(*map(self._code.load, two))
        for distance in (8, 4, 2, 1):
            order = _WORDS([lane ^ distance for lane in range(_LANES)])
            vector = combine(vector, self._code.shuffle_vector(vector, vector, order))
        return self._code.extract_element(vector, _WORD(0))

    def _spread(self, number: Any) -> Any:
        alone = self._code.insert_element(ir.VectorType(number.type, _LANES)(ir.Undefined), number, _WORD(0))
        return self._code.shuffle_vector(alone, alone, _WORDS([0] * _LANES))


def _constant(number: float) -> Any:
    return _FLOATS([number] * _LANES)
