"""The one place that chooses among kernels: for linear layers, for operations on rows, and for attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from ...contract.errors import StartupError
from ...contract.messages import Baseline
from ..device.diagnosis import first_line
from .attention import AttentionBackend
from .attention_check import check_backend, check_invariance, check_linear
from .checks import KernelChecks
from .cpu import has_kernels
from .cuda import has_triton
from .kv_pool import CacheSpec
from .linear import TORCH, LinearKernel
from .pointwise import Pointwise


def has_bfloat16_products() -> bool:
    """Whether this CPU has the instruction that multiplies bfloat16 numbers."""
    from .cpu.processor import HAS_BFLOAT16  # imports Numba

    return HAS_BFLOAT16


def name_processor(device: torch.device) -> str:
    """Exact engines give the same bits if their processors have the same name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    from .cpu.processor import HAS_AMX, NAME  # imports Numba

    return f"{NAME}, {'AMX' if HAS_AMX else torch.backends.cpu.get_cpu_capability()}"


def choose_page_size(device: str, *, is_batch_invariant: bool) -> int:
    """flash-attn takes pages only in multiples of 256 tokens."""
    return 256 if device == "cuda" and not is_batch_invariant and find_spec("flash_attn") else 32


@cache
def choose_linear(
    device: str, dtype: torch.dtype, stored_dtype: torch.dtype, *, is_batch_invariant: bool = False
) -> LinearKernel:
    """For weights that will be kept in `stored_dtype`. On a CPU, the fastest kernel that passes its check."""
    if not has_kernels(device, dtype):
        return _invariant_linear() if is_batch_invariant and device == "cuda" else TORCH
    from .cpu.linear import BFLOAT16, FLOAT32  # imports only where the kernels compile

    checks = KernelChecks(torch.device(device))
    for kernel in [BFLOAT16, FLOAT32] if dtype == torch.bfloat16 and has_bfloat16_products() else [FLOAT32]:
        if checks.passes(f"the {kernel.name} product", partial(check_linear, kernel, stored_dtype)):
            return kernel
    return TORCH


def choose_pointwise(device: str, dtype: torch.dtype) -> Pointwise:
    """For a vision tower. A decoder uses those of its attention back end."""
    if has_kernels(device, dtype):
        from .cpu.pointwise import CompiledPointwise  # imports only where the kernels compile

        return CompiledPointwise()
    return Pointwise()


def choose_tower_functions(device: str, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A vision tower runs inside it."""
    if not has_kernels(device, dtype):
        return nullcontext()
    from .cpu.processor import HAS_AMX  # these import only where the kernels compile
    from .cpu.tower_attention import TowerAttention
    from .cpu.tower_products import TowerProducts

    return TowerAttention() if HAS_AMX and dtype == torch.bfloat16 else TowerProducts()


def fast_backends(device: str, dtype: torch.dtype) -> list[type[AttentionBackend]]:
    """The attention back ends that may work here, fastest first."""
    if has_kernels(device, dtype):
        from .cpu.attention import CompiledAttention  # imports only where the kernels compile

        return [CompiledAttention]
    if device == "cpu" or dtype == torch.float32 or not has_triton():
        return []
    from .cuda.attention import TritonAttention  # these import Triton, which a CPU does not need
    from .cuda.flash import FlashAttention

    return [FlashAttention, TritonAttention] if find_spec("flash_attn") else [TritonAttention]


def choose_backend(
    specs: list[CacheSpec],
    page_size: int,
    dtype: torch.dtype,
    checks: KernelChecks,
    baseline: Baseline | None,
    *,
    linear: LinearKernel = TORCH,
    is_batch_invariant: bool = False,
) -> type[AttentionBackend]:
    """The fastest attention back end that passes its check for these layers. Every rank must call this.

    If it and `linear` would make the engine exact, that is checked too.

    Only the first engine chooses. A later one takes the baseline's back end or fails to start, since a brief
    lack of memory would otherwise leave it slow for as long as it runs.
    """
    kinds = {_kind_of(spec) for spec in specs}

    def check(backend: type[AttentionBackend]) -> None:
        for spec in kinds:
            # Streams are waiting for a later engine, and the first one has tried the same kernels at length.
            check_backend(backend, spec, page_size, dtype, checks.device, is_brief=baseline is not None)
            # A later engine's canary shows that it has the first one's bits.
            if backend.is_batch_invariant and not baseline and linear.is_batch_invariant:
                check_invariance(backend, linear, spec, page_size, dtype, checks.device)

    backends = [backend for backend in fast_backends(checks.device.type, dtype) if backend.serves(specs)]
    if is_batch_invariant and not baseline:
        return _require_invariant(backends, check)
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


def _require_invariant(
    backends: list[type[AttentionBackend]], check: Callable[[type[AttentionBackend]], None]
) -> type[AttentionBackend]:
    """No slower path would keep the flag's promise, so a failure stops the start."""
    cause = "they cannot be compiled, or do not take this model's heads"
    for backend in backends:
        if backend.is_batch_invariant:
            try:
                check(backend)
                return backend
            except Exception as error:  # kernels, drivers and compilers each raise their own types
                cause = first_line(error)
    raise StartupError(
        f"--batch-invariant needs kernels that do not work here ({cause}); "
        "see what the machine needs in docs/gpu.md, or leave the flag out."
    )


def _kind_of(spec: CacheSpec) -> CacheSpec:
    """Layers that differ only in their windows and in their sinks' values share one check."""
    return spec._replace(
        window=None, shares=None, sinks=spec.sinks and tuple(head % 3 for head in range(spec.num_heads))
    )


def _invariant_linear() -> LinearKernel:
    from .cuda.linear import INVARIANT  # imports Triton

    return INVARIANT
