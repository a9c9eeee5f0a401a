"""A step that never ends. On a GPU, a kernel spins and the engine waits for it."""

import threading

import torch
from torch import Tensor

_SPIN_CYCLES = 2**39  # about five minutes, so that a card which cannot end the kernel is not lost for good


def inject(rows: Tensor) -> None:
    if rows.is_cuda:
        torch.cuda._sleep(_SPIN_CYCLES)
        torch.cuda.synchronize()
    threading.Event().wait()
