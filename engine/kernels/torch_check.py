"""RoPE's angles and the sampler are torch's own kernels, so an exact engine on a CPU checks them too."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

_WIDTH = 40_003  # enough for threads to share a row, and no multiple of any vector's width


def is_torch_invariant() -> bool:
    """Whether each gives a row the same bits alone and among others."""
    rows = 30 * torch.rand(3, _WIDTH, generator=torch.Generator().manual_seed(0))
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "cos": Tensor.cos,
        "sin": Tensor.sin,
        "exp": Tensor.exp,
        "log": lambda some: some.double().log(),
        "log_softmax": lambda some: some.log_softmax(-1),
        "sum": lambda some: some[:, : 128 * 300].unflatten(1, (-1, 128)).sum(-1),
    }
    for name, function in functions.items():
        if not torch.equal(function(rows), torch.cat([function(row.clone()) for row in rows.split(1)])):
            print(f"torch's {name} depends on the batch here, so the engine is not exact.", file=sys.stderr)
            return False
    return True
