"""The matrix products that a vision tower makes outside its linear layers, as Gemma's do to pool patches.

torch may split a long sum among its threads, and the engine's thread count changes as it runs. These
products are a small part of a tower's work, so they run on one thread.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class TowerProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function not in (torch.matmul, Tensor.matmul):  # `@` arrives as the second
            return function(*args, **kwargs or {})
        num_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*args, **kwargs or {})
        finally:
            torch.set_num_threads(num_threads)
