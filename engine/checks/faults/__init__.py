"""How each injectable kind of fault is caused: one module a kind, named by its value in `FaultKind`.

A module has one function, `inject(rows)`. It gets the hidden states of the requests that are to be hit.
"""

from typing import NoReturn

import torch

from ....contract.faults import FaultKind


def raise_cuda_error(kind: FaultKind, message: str) -> NoReturn:
    """On a CPU, raise what torch raises for this fault on a GPU."""
    error = torch.AcceleratorError(f"CUDA error: {message} (injected)")
    vars(error)["error_code"] = kind.traits.cuda_code
    raise error


def wait_for_error(device: torch.device) -> None:
    """Left to surface later, a kernel's error could meet the freeing of pinned memory, where torch aborts."""
    torch.cuda.synchronize(device)
