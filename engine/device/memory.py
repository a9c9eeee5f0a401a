"""Host memory that starts out private, and can later be exchanged for a shared file at the same address."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

_MAP_FIXED = 0x10


def mappable_memory(num_rows: int, row_elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. On a CPU it has a mapping to itself, so that `map_file_over` can replace it."""
    num_bytes = num_rows * row_elements * dtype.itemsize
    if device.type != "cpu" or num_bytes == 0:
        return torch.empty(num_rows, row_elements, dtype=dtype, device=device)
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(num_rows, row_elements)


def map_file_over(tensor: Tensor, descriptor: int, offset: int) -> None:
    """From now on this tensor from `mappable_memory`, and every view of it, is that part of the file."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    address, length = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if libc.mmap(address, length, access, flags, descriptor, ctypes.c_int64(offset)) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # A core dump would otherwise allocate and write all of the file, used or not, before the process ends.
    libc.madvise(address, length, mmap.MADV_DONTDUMP)
