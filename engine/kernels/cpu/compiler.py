"""Numba as the kernels use it: compiled in the launcher, kept on disk, and run on torch's own OpenMP threads.

Numba's parallel loops cannot be used: they refuse to run after a fork, and a second thread pool would
compete with torch's for the cores. So `for_each` writes out the call to OpenMP itself.
"""

import ctypes
import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .elements import NUMBA_TYPES
from .processor import HAS_AMX

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Without Numba's runtime nothing can be allocated, and threads do not contend for reference counts.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
CACHE_LINE = 64
_INT = ir.IntType(32)
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))

for _name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
    binding.add_symbol(_name, ctypes.cast(ctypes.CDLL(torch._C.__file__)[_name], ctypes.c_void_p).value)


def kernel(parameters: str) -> Callable[[Function], Function]:
    """For Python to call. Types and layouts are checked, but indices are not."""

    def decorate(function: Function) -> Function:
        # Numba names its files after the function, and notices changes only in the function's own module.
        named = FunctionType(function.__code__, function.__globals__)
        named.__qualname__ += f"_{zlib.crc32(_SOURCES + parameters.encode(), HAS_AMX):x}"
        try:
            return cast(Function, numba.njit(f"void({parameters})", cache=True, **_OPTIONS)(named))
        except Exception:  # Numba's cache folder cannot be written, or its files are damaged
            return cast(Function, numba.njit(f"void({parameters})", **_OPTIONS)(named))

    return decorate


def kernel_by_dtype(parameters: str) -> Callable[[Function], Callable[[torch.dtype], Function]]:
    """A kernel for each dtype, whose Numba type stands for `{}`. It is compiled when first asked for."""
    return lambda function: functools.cache(
        lambda dtype: kernel(parameters.replace("{}", NUMBA_TYPES[dtype]))(function)
    )


def inlined(function: Function) -> Function:
    """For kernels to call. Its sums may be reordered, so that they vectorise, but NaN stays NaN."""
    return _inner(function, {"contract", "reassoc", "nsz"})


def inlined_exactly(function: Function) -> Function:
    """The same, but its arithmetic stays in the order written."""
    return _inner(function, {"contract"})


def _inner(function: Function, fastmath_flags: set[str]) -> Function:
    unwrapped: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(fastmath=fastmath_flags, **unwrapped, **_OPTIONS)(function))


@contextmanager
def _own_items(thread: Any, count: Any) -> Iterator[Any]:
    number = thread.sext(call(thread, "omp_get_thread_num", _INT), count.type)
    num_threads = thread.sext(call(thread, "omp_get_num_threads", _INT), count.type)
    start = thread.sdiv(thread.mul(number, count), num_threads)
    stop = thread.sdiv(thread.mul(thread.add(number, count.type(1)), count), num_threads)
    with cgutils.for_range_slice(thread, start, stop, count.type(1)) as (item, _):
        yield item


@contextmanager
def _free_items(thread: Any, count: Any, num_taken: Any) -> Iterator[Any]:
    with cgutils.for_range(thread, count) as loop:
        item = thread.atomic_rmw("add", num_taken, count.type(1), "monotonic")
        with thread.if_then(thread.icmp_signed(">=", item, count)):
            loop.do_break()
        yield item


def _parallel_loop(function: Any, arguments: Any, *, is_in_turn: bool) -> Any:
    signature = (types.intp, *arguments)
    function.dispatcher.compile(signature)
    compiled = function.dispatcher.overloads[signature]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        num_taken = cgutils.alloca_once_value(builder, values[1].type(0))
        fields = cgutils.make_anonymous_struct(builder, [num_taken, *values[1:]])
        shared = cgutils.alloca_once_value(builder, fields)
        name = builder.module.get_unique_name("thread_body")
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), name)
        body.linkage = "internal"
        body.attributes.add("noinline")  # so that one thread runs the very code that several do

        thread = ir.IRBuilder(body.append_basic_block())
        taken, count, rest = cgutils.unpack_tuple(thread, thread.load(body.args[0]))
        with _free_items(thread, count, taken) if is_in_turn else _own_items(thread, count) as item:
            given = [item, *cgutils.unpack_tuple(thread, rest)]
            context.call_internal_no_propagate(thread, compiled.fndesc, compiled.signature, given)
        thread.ret_void()

        is_alone = builder.icmp_signed("==", values[1], count.type(1))
        with builder.if_else(is_alone) as (alone, together):
            with alone:
                builder.call(body, [shared])
            with together:
                pointers = [builder.bitcast(each, cgutils.voidptr_t) for each in (body, shared)]
                call(builder, "GOMP_parallel", ir.VoidType(), *pointers, _INT(0), _INT(0))

    return types.void(function, types.intp, arguments), generate


@intrinsic
def _for_each(typing: Any, function: Any, count: Any, arguments: Any) -> Any:
    """`for_each(function, count, arguments)` calls `function(item, *arguments)` for `count` items.

    Each thread takes an equal run of consecutive items.
    """
    return _parallel_loop(function, arguments, is_in_turn=False)


@intrinsic
def _for_each_in_turn(typing: Any, function: Any, count: Any, arguments: Any) -> Any:
    """The same for items of unequal cost: a thread takes the next one whenever it is free."""
    return _parallel_loop(function, arguments, is_in_turn=True)


@intrinsic
def _on_stack(typing: Any, kind: Any, height: Any, width: Any) -> Any:
    """`on_stack(dtype, height, width)` is an unset matrix that lasts until the caller returns."""
    matrix = types.Array(kind.dtype, 2, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        shape, element = values[1:], context.get_data_type(kind.dtype)
        data = builder.alloca(element, builder.mul(*shape))
        data.align = CACHE_LINE
        size = shape[0].type(context.get_abi_sizeof(element))
        array = context.make_array(matrix)(context, builder)
        strides = builder.mul(shape[1], size), size
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    return matrix(kind, types.intp, types.intp), generate


_Loop = Callable[[Callable[..., None], int, tuple[Any, ...]], None]
for_each, for_each_in_turn = cast(_Loop, _for_each), cast(_Loop, _for_each_in_turn)
on_stack = cast(Callable[[Any, int, int], NDArray[Any]], _on_stack)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def prefetch(builder: Any, cursor: Any, num_lines: int, advance_bytes: Any) -> None:
    """Fetches cache lines from the address that `cursor` holds, and moves that on."""
    ahead = builder.load(cursor)
    for line in range(num_lines):
        address = builder.gep(ahead, [_INT(line * CACHE_LINE)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))
    builder.store(builder.gep(ahead, [advance_bytes]), cursor)
