"""The dtypes of weights and of the cache, as the kernels see them. All sums are float32.

Numba has no 16-bit floats, so an array of uint16 stands for bfloat16 and one of int16 for float16.
A uint32 is a pair of bfloat16 numbers.
"""

from collections.abc import Callable
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from ..kv_pool import KVPool

Elements = NDArray[Any]

BFLOAT16, FLOAT16, PAIR = types.uint16, types.int16, types.uint32
NUMBA_TYPES = {torch.float32: "f4", torch.bfloat16: "u2", torch.float16: "i2", torch.uint32: "u4"}
_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOATS = ir.VectorType(_BFloat(), 32)  # what AVX-512's bfloat16 instructions take


def elements_of(tensor: Tensor) -> Elements:
    """The same memory."""
    return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


def floats_of(tensor: Tensor) -> NDArray[np.float32]:
    """Contiguous float32: the same memory if the tensor is that already."""
    if tensor.dtype is not torch.float32:
        tensor = tensor.float()
    return np.ascontiguousarray(tensor.numpy())


def tensor_of(floats: NDArray[np.float32], dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(floats)
    return tensor if dtype is torch.float32 else tensor.to(dtype)


_ARRAYS: WeakKeyDictionary[KVPool, list[tuple[Elements, Elements]]] = WeakKeyDictionary()


def arrays_of(pool: KVPool) -> list[tuple[Elements, Elements]]:
    """Each layer's keys and values, with their axes in the order that a head-major pool stores them."""
    if (arrays := _ARRAYS.get(pool)) is None:
        arrays = _ARRAYS[pool] = [
            (elements_of(keys.permute(0, 2, 3, 1)), elements_of(values.transpose(1, 2)))
            for keys, values in zip(pool.keys, pool.values, strict=True)
        ]
    return arrays


@intrinsic
def _narrowed(typing: Any, number: Any, like: Any) -> Any:
    """`narrowed(number, like)` is the nearest element of that array's type."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if like.dtype == FLOAT16:
            return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))
        if like.dtype != BFLOAT16:
            return values[0]
        word = ir.IntType(32)
        bits = builder.bitcast(values[0], word)
        to_even = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.lshr(builder.add(builder.add(bits, word(0x7FFF)), to_even), word(16))
        is_nan = builder.fcmp_unordered("uno", values[0], values[0])
        return builder.trunc(builder.select(is_nan, word(0x7FC0), rounded), ir.IntType(16))

    return like.dtype(types.float32, like), generate


narrowed = cast(Callable[[Any, Elements], Any], _narrowed)
