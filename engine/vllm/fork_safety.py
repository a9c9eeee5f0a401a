"""Imports ahead of the fork all that can be imported without starting CUDA, which a fork cannot inherit."""

import ctypes
import os
from collections.abc import Callable

import torch

_CUDA_ERROR_NOT_INITIALIZED = 3


def has_started_cuda() -> bool:
    """Asks the driver, since libraries other than torch can start it too. Asking does not start it."""
    if torch.version.cuda is None:
        return bool(torch.cuda.is_initialized())
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def leaves_cuda_alone(work: Callable[[], object]) -> bool:
    """Tries `work` in a throwaway process. Some of vLLM's models start CUDA as they are imported."""
    if (pid := os.fork()) == 0:
        is_safe = False
        try:
            work()
            is_safe = not has_started_cuda()
        finally:
            os._exit(0 if is_safe else 1)
    return os.waitpid(pid, 0)[1] == 0
