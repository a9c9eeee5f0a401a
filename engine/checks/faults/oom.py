"""An allocation that fails."""

import torch
from torch import Tensor


def inject(rows: Tensor) -> None:
    raise torch.OutOfMemoryError("out of memory (injected)")
