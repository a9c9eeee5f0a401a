"""Float32 kernels for all that a CPU does between its matrix products.

A matrix product evicts the processor's caches, so each small torch call after it costs tens of microseconds,
and a step would make a thousand of them. The kernels do that work in five calls a layer.
"""

import functools
import importlib
import sys

import torch

from ...device.diagnosis import first_line


def has_kernels(device: str, dtype: torch.dtype) -> bool:
    """The first call compiles them. That happens in the launcher, so engines inherit the compiled code."""
    return device == "cpu" and dtype == torch.float32 and _compile()


@functools.cache
def _compile() -> bool:
    try:
        importlib.import_module(".kernels", __package__)
    except Exception as error:  # torch may lack OpenMP, and Numba raises many types
        cause = f"{type(error).__name__}: {first_line(error)}"
        print(
            f"The CPU kernels did not compile, so a slower path is used. {cause}", file=sys.stderr, flush=True
        )
        return False
    return True
