"""A read through a null pointer."""

import ctypes

from torch import Tensor


def inject(rows: Tensor) -> None:
    ctypes.string_at(0)
