"""Which of torch's functions give a row the same bits on a CPU, whatever else is in its batch.

Most do. But a matrix product picks its method by its size, and a few activations compute the last elements
of a thread's share with another `exp`. The general backbone replaces those. A model that calls anything
else is still served, but is not bit-exact.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.linear import Linear

# They make, move or compare numbers.
_COPYING = """
    get getitem setitem arange as_tensor cat chunk clamp clamp_max clamp_min clip clone concat contiguous
    copy detach dropout embedding empty empty_like expand expand_as flatten float full full_like gather
    index_select masked_fill max maximum min minimum movedim narrow neg new_empty new_full new_ones new_zeros
    ones ones_like pad permute relu repeat repeat_interleave reshape reshape_as scalar_tensor scatter split
    split_with_sizes squeeze stack tensor tensor_split to topk transpose type type_as unbind unflatten
    unsqueeze view view_as where zeros zeros_like
"""
# IEEE 754 fixes their results.
_ARITHMETIC = "abs add div floor mul multiply rdiv reciprocal rsqrt rsub sqrt square sub"
# torch has one routine for every element.
TRANSCENDENTALS = ("cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh")
_INVARIANT = {*_COPYING.split(), *_ARITHMETIC.split(), *TRANSCENDENTALS, "layer_norm", "rms_norm"}
_ALONG_ROWS = ("mean", "softmax", "std", "sum")  # invariant over the last dimension
_POWERS = (-1, -0.5, 0.5, 2, 3)  # which torch computes by arithmetic


def _sigmoid(x: Tensor) -> Tensor:
    return x.neg().exp_().add_(1).reciprocal_()


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    return x.mul_(_sigmoid(x)) if inplace else x * _sigmoid(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.sigmoid: _sigmoid,
    Tensor.sigmoid: _sigmoid,
    F.silu: _silu,
    F.gelu: _gelu,
    F.softplus: _softplus,
}


class InvariantFunctions(TorchFunctionMode):
    """While it is entered, the replacements are called in place of torch's functions."""

    def __init__(self, products: Mapping[Tensor, Linear]) -> None:
        """`products` is by weight, for the models that call `F.linear` themselves, as routers do."""
        super().__init__()

        def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            product = products[weight](rows.reshape(-1, rows.shape[-1])).view(*rows.shape[:-1], -1)
            return product if bias is None else product + bias

        self._replacements = REPLACEMENTS | {F.linear: linear}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **kwargs or {})


class InvarianceAudit(TorchFunctionMode):
    """Notes what a model calls while it is entered."""

    def __init__(self, matrices: Container[Tensor]) -> None:
        """`matrices` are the weights that `InvariantFunctions` will have products for."""
        super().__init__()
        self._matrices = matrices
        self.needs_replacements = False
        self.varying: set[str] = set()  # the names of functions that have no replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple | list) else [result]
        numbers = [each for each in results if isinstance(each, Tensor) and _is_rounded(each)]
        if func in REPLACEMENTS or (func is F.linear and len(args) > 1 and args[1] in self._matrices):
            self.needs_replacements = True
        elif numbers and not _is_invariant(name := func.__name__.strip("_"), args, kwargs or {}, numbers):
            self.varying.add(name)
        return result


def _is_rounded(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_invariant(name: str, args: Any, kwargs: dict[str, Any], results: Iterable[Tensor]) -> bool:
    if any(each.is_complex() for each in results) or "alpha" in kwargs:  # fused multiply-adds, in places
        return False
    if name in _ALONG_ROWS:
        return kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, args[0].ndim - 1)
    if name == "pow":
        return isinstance(args[1], int | float) and args[1] in _POWERS
    if name == "rpow":
        return bool(args[0].ndim == 1)  # RoPE's frequencies, which LongRoPE works out in its first pass
    if name == "matmul":
        return bool(args[0].shape[-1] == 1)  # an outer product, as in RoPE, adds nothing up
    return name in _INVARIANT
