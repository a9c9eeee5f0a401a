"""An index out of range, which fails an assertion inside a kernel."""

import torch
from torch import Tensor

from ....contract.faults import FaultKind
from . import raise_cuda_error, wait_for_error


def inject(rows: Tensor) -> None:
    if not rows.is_cuda:
        raise_cuda_error(FaultKind.DEVICE_ASSERT, "device-side assert triggered")
    rows.index_select(0, torch.full((1,), len(rows), device=rows.device))
    wait_for_error(rows.device)
