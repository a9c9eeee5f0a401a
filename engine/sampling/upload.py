"""Copies to and from the device. This package has its own, since it loads without the rest of the engine."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On CUDA it goes through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(*tensors: Tensor) -> list[NDArray[Any]]:
    """One wait for them all."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors[1:]]
    # Copies finish in order, so only the last has to block. An empty one would not.
    assert tensors[0].numel()
    return [copy.numpy() for copy in (tensors[0].cpu(), *copies)]


def select_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend, so if there are as many as the tensor has, nothing is copied."""
    if len(rows) == len(tensor):
        return tensor
    return tensor.index_select(0, upload(np.array(rows), tensor.device))


def replace_rows(tensor: Tensor, rows: list[int], values: Tensor) -> None:
    """The reverse of `select_rows`."""
    if values is not tensor:
        tensor.index_copy_(0, upload(np.array(rows), tensor.device), values)
