"""Tells which kind of fault an exception is."""

import errno
import re

import torch

from ...contract.faults import KIND_OF_CUDA_CODE, Fault, FaultKind

_CUDA_OUT_OF_MEMORY = 2
# After these, NVIDIA documents that the process cannot use the device again, or that it should not.
_STICKY_CUDA_CODES = {214, 220, 226, 702, 714, 715, 716, 717, 718, 719, 721, 810, 999, *KIND_OF_CUDA_CODE}


def diagnose(error: Exception, device: torch.device) -> Fault:
    """Error messages can mislead, so this probes the device. The watchdog ends a probe that hangs."""
    cause = f"{type(error).__name__}: {first_line(error)}"
    code = getattr(error, "error_code", None)
    if code in _STICKY_CUDA_CODES:
        return Fault(KIND_OF_CUDA_CODE.get(code, FaultKind.DEVICE_ERROR), cause)
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as hidden:
        return Fault(KIND_OF_CUDA_CODE.get(getattr(hidden, "error_code", 0), FaultKind.DEVICE_ERROR), cause)
    return Fault(FaultKind.OOM if is_out_of_memory(error) else FaultKind.EXCEPTION, cause)


def is_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        # The CPU allocator and cuBLAS raise no OutOfMemoryError, so their messages are matched.
        or re.search("can't allocate memory|ALLOC_FAILED", str(error)) is not None
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
