"""Between tensors and the plain arrays that cross process boundaries."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...contract.arrays import Array


def to_array(tensor: Tensor) -> Array:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return Array(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def to_tensor(array: Array, rows: slice = slice(None)) -> Tensor:
    """A copy of the array, or of some of its rows."""
    start, stop, _ = rows.indices(array.shape[0])
    row_bytes = len(array.data) // array.shape[0]
    data = bytearray(memoryview(array.data)[start * row_bytes : stop * row_bytes])
    return torch.frombuffer(data, dtype=getattr(torch, array.dtype)).view(-1, *array.shape[1:])


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """To the device without waiting for it: on CUDA, through pinned memory."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """The same, into memory that a CUDA graph knows."""
    tensor = torch.as_tensor(values)
    target.copy_(tensor if target.is_cpu else tensor.pin_memory(), non_blocking=True)
