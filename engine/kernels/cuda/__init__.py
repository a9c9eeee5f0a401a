"""What runs only on CUDA: the Triton kernels, flash-attn's, and graph capture."""

import functools
import sys

from ...device.diagnosis import first_line


@functools.cache
def has_triton() -> bool:
    """The first call imports it. That happens in the launcher, so engines inherit the work."""
    try:
        from .compiler import prepare_compiler
    except ImportError as error:
        print(
            f"Triton cannot be imported, so a slower path is used. {first_line(error)}",
            file=sys.stderr,
            flush=True,
        )
        return False
    prepare_compiler()
    return True
