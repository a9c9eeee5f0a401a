"""A write to device memory that is not mapped."""

import torch
from torch import Tensor

from ....contract.faults import FaultKind
from . import raise_cuda_error, wait_for_error


def inject(rows: Tensor) -> None:
    if not rows.is_cuda:
        raise_cuda_error(FaultKind.ILLEGAL_ADDRESS, "an illegal memory access was encountered")
    storage = torch._C._construct_storage_from_data_pointer(2**44, rows.device, 2**20)
    torch.empty(0, device=rows.device).set_(storage).fill_(1)
    wait_for_error(rows.device)
