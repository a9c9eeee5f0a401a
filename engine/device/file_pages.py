"""Gives back the memory that reading a mapped file has taken."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import psutil
from torch import Tensor


def release_file_pages(tensors: Iterable[Tensor]) -> None:
    """Stop holding the files that these tensors are mapped from. They can still be read."""
    if sys.platform != "linux":
        return
    addresses = [tensor.data_ptr() for tensor in tensors]
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(address, 16) for address in region.addr.split("-"))
        # A page that has been written to is anonymous, and the file could not bring it back.
        is_file = region.path.startswith("/") and not region.anonymous
        if is_file and any(start <= address < stop for address in addresses):
            length = ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)
