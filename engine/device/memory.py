"""Host memory that starts out private, and can later be exchanged for a shared file at the same address.

It uses huge pages where Linux has them. With small ones, a killed engine takes 0.1 s or more for each
gigabyte before it is gone, and the next one twice that to map it again.
"""

import ctypes
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 * 2**20
# Linux's numbers, which Python's mmap lacks.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def aligned(offset: int, num_bytes: int) -> int:
    """The first address or file offset from this one on at which memory of this size should begin."""
    return offset + -offset % (_HUGE_PAGE_BYTES if num_bytes >= _HUGE_PAGE_BYTES else mmap.PAGESIZE)


def mappable_memory(num_rows: int, row_elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. On a CPU it has a mapping to itself, so that `map_file_over` can replace it."""
    num_bytes = num_rows * row_elements * dtype.itemsize
    if device.type != "cpu" or num_bytes == 0 or sys.platform != "linux":
        return torch.empty(num_rows, row_elements, dtype=dtype, device=device)
    memory = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = aligned(whole.data_ptr(), num_bytes) - whole.data_ptr()
    _libc.madvise(whole.data_ptr() + start, num_bytes, mmap.MADV_HUGEPAGE)
    rows = torch.frombuffer(memory, dtype=dtype, count=num_rows * row_elements, offset=start)
    return rows.view(num_rows, row_elements)


def map_file_over(tensor: Tensor, descriptor: int, offset: int) -> None:
    """From now on this tensor from `mappable_memory`, and every view of it, is that part of the file."""
    address, length = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address, length, access, flags, descriptor, ctypes.c_int64(offset)) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # A core dump would otherwise allocate and write all of the file, used or not, before the process ends.
    _libc.madvise(address, length, mmap.MADV_DONTDUMP)


def use_huge_pages(tensor: Tensor, rows: list[int]) -> None:
    """Allocate these rows of a mapped file in huge pages, which by default only private memory gets.

    The rows keep their contents. Where this fails, as before Linux 6.1, they get small pages when written.
    """
    row_bytes = tensor.nbytes // len(tensor) if rows else 0
    numbers = {
        number
        for row in rows
        for number in range(
            row * row_bytes // _HUGE_PAGE_BYTES, -(-(row + 1) * row_bytes // _HUGE_PAGE_BYTES)
        )
        if number < tensor.nbytes // _HUGE_PAGE_BYTES
    }
    addresses = [tensor.data_ptr() + number * _HUGE_PAGE_BYTES for number in numbers]
    if len(addresses) < 2 or torch.get_num_threads() == 1:
        for address in addresses:
            _collapse(address)
        return
    # The kernel zeroes each page, which in a virtual machine can take milliseconds.
    with ThreadPoolExecutor(torch.get_num_threads(), "huge pages") as threads:
        threads.map(_collapse, addresses)


def _collapse(address: int) -> None:
    ctypes.string_at(address, 1)  # the kernel collapses only a range that has a page already
    _libc.madvise(address, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)
