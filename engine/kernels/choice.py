"""The one place that chooses among kernels: for linear layers, for operations on rows, and for attention."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ...contract.errors import StartupError
from ...contract.messages import Baseline
from .attention import AttentionBackend
from .attention_check import check_backend
from .checks import KernelChecks
from .cpu import has_kernels
from .cpu.linear import FBGEMM_FP16, ONEDNN, works
from .cuda.attention import FlashAttention, TorchVarlenAttention
from .kv_pool import CacheSpec
from .linear import TORCH, LinearKernel
from .pointwise import Pointwise

_MIN_ONEDNN_ELEMENTS = 2**16  # below this, its cost per call outweighs its speed


def has_float16_linear() -> bool:
    """Whether this CPU can multiply float32 rows by float16 weights."""
    return works(FBGEMM_FP16, torch.float32)


def choose_linear(weight: Tensor, device: str, dtype: torch.dtype, *, packs_float16: bool) -> LinearKernel:
    if packs_float16 and weight.itemsize == 2 and _fits_float16(weight):
        return FBGEMM_FP16
    if device == "cpu" and weight.numel() >= _MIN_ONEDNN_ELEMENTS and works(ONEDNN, dtype):
        return ONEDNN
    return TORCH


def choose_pointwise(device: str, dtype: torch.dtype) -> Pointwise:
    if has_kernels(device, dtype):
        from .cpu.pointwise import CompiledPointwise  # imports only where the kernels compile

        return CompiledPointwise()
    return Pointwise()


def fast_backends(device: str, dtype: torch.dtype) -> list[type[AttentionBackend]]:
    """The attention back ends that may work here, fastest first."""
    if has_kernels(device, dtype):
        from .cpu.attention import CompiledAttention  # imports only where the kernels compile

        return [CompiledAttention]
    if device == "cpu" or dtype == torch.float32:
        return []
    return [FlashAttention, TorchVarlenAttention] if find_spec("flash_attn") else [TorchVarlenAttention]


def choose_backend(
    specs: list[CacheSpec],
    page_size: int,
    dtype: torch.dtype,
    checks: KernelChecks,
    baseline: Baseline | None,
) -> type[AttentionBackend]:
    """The fastest attention back end that passes its check for these layers. Every rank must call this.

    Only the first engine chooses. A later one takes the baseline's back end or fails to start, since a brief
    lack of memory would otherwise leave it slow for as long as it runs.
    """

    def check(backend: type[AttentionBackend]) -> None:
        for spec in {spec._replace(window=None) for spec in specs}:
            check_backend(backend, spec, page_size, dtype, checks.device)

    backends = fast_backends(checks.device.type, dtype)
    if baseline:
        checks = replace(checks, may_fall_back=False)
        backends = [backend for backend in backends if backend.name == baseline.attention_backend]
        if not backends and baseline.attention_backend != AttentionBackend.name:
            raise StartupError(
                f"The first engine uses {baseline.attention_backend} attention, which is not available here. "
                "Install the same libraries on every machine."
            )
    for backend in backends:
        if checks.passes(f"{backend.name} attention", partial(check, backend)):
            return backend
    return AttentionBackend


def _fits_float16(weight: Tensor) -> bool:
    lowest, highest = weight.aminmax()
    return max(-lowest.item(), highest.item()) <= torch.finfo(torch.float16).max
