"""The kernels of a CPU: matrix products, attention, and the work between them.

They are batch-invariant by construction: every sum has one order, which its own row alone decides. Rows are
float32 from one kernel to the next in every dtype. The dtype sets how weights and the cache are stored, and
whether a product rounds its inputs to bfloat16.
"""

import functools
import importlib
import sys

import torch

from ...device.diagnosis import first_line


def has_kernels(device: str, dtype: torch.dtype) -> bool:
    """The first call compiles them. That happens in the launcher, so engines inherit the compiled code."""
    return device == "cpu" and _compile(dtype)


@functools.cache
def _compile(dtype: torch.dtype) -> bool:
    try:
        importlib.import_module(".attention_kernel", __package__).attend(dtype)
        if dtype == torch.bfloat16 and importlib.import_module(".processor", __package__).HAS_AMX:
            importlib.import_module(".amx_attention", __package__).attend(dtype)
        importlib.import_module(".row_kernels", __package__).rope_and_store(dtype)
    except Exception as error:  # torch may lack OpenMP, and Numba raises many types
        cause = f"{type(error).__name__}: {first_line(error)}"
        print(
            f"The CPU kernels did not compile, so a slower path is used. {cause}", file=sys.stderr, flush=True
        )
        return False
    return True
