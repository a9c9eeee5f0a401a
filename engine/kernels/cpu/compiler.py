"""Numba as the kernels use it: compiled on import, kept on disk, and run on torch's own OpenMP threads.

Numba's parallel loops cannot be used: they refuse to run after a fork, and a second thread pool would
compete with torch's for the cores. So `for_each` writes out the call to OpenMP itself.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime nothing can be allocated, and threads do not contend for reference counts.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INT = ir.IntType(32)

for _name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
    binding.add_symbol(_name, ctypes.cast(ctypes.CDLL(torch._C.__file__)[_name], ctypes.c_void_p).value)


def kernel(parameters: str) -> Callable[[Function], Function]:
    """For Python to call. Types and layouts are checked, but indices are not."""

    def decorate(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(f"void({parameters})", cache=True, **_OPTIONS)(function))
        except Exception:  # Numba's cache folder cannot be written, or its files are damaged
            return cast(Function, numba.njit(f"void({parameters})", **_OPTIONS)(function))

    return decorate


def inlined(function: Function) -> Function:
    """For kernels to call. Its sums may be reordered, so that they vectorise, but NaN stays NaN."""
    return _inner(function, {"contract", "reassoc", "nsz"})


def inlined_exactly(function: Function) -> Function:
    """The same, but its arithmetic stays in the order written."""
    return _inner(function, {"contract"})


def _inner(function: Function, fastmath_flags: set[str]) -> Function:
    unwrapped: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(fastmath=fastmath_flags, **unwrapped, **_OPTIONS)(function))


def _for_each(typing: Any, function: Any, count: Any, arguments: Any) -> Any:
    """`for_each(function, count, arguments)` calls `function(item, *arguments)` for `count` items."""
    signature = (types.intp, *arguments)
    function.dispatcher.compile(signature)
    compiled = function.dispatcher.overloads[signature]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values[1:]))
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "thread_body")
        body.linkage = "internal"

        # What each thread runs: every nth item, from its own number on.
        thread = ir.IRBuilder(body.append_basic_block())
        stop, rest = cgutils.unpack_tuple(thread, thread.load(body.args[0]))
        start = thread.sext(_call(thread, "omp_get_thread_num", _INT), stop.type)
        step = thread.sext(_call(thread, "omp_get_num_threads", _INT), stop.type)
        with cgutils.for_range_slice(thread, start, stop, step) as (item, _):
            given = [item, *cgutils.unpack_tuple(thread, rest)]
            context.call_internal_no_propagate(thread, compiled.fndesc, compiled.signature, given)
        thread.ret_void()

        is_alone = builder.icmp_signed("==", values[1], stop.type(1))
        with builder.if_else(is_alone) as (alone, together):
            with alone:
                builder.call(body, [shared])
            with together:
                _call(builder, "GOMP_parallel", ir.VoidType(), body, shared, _INT(0), _INT(0))

    return types.void(function, types.intp, arguments), generate


for_each = cast(Callable[[Callable[..., None], int, tuple[Any, ...]], None], intrinsic(_for_each))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
