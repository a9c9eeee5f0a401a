"""Faults on demand, for --enable-fault-injection. Ordinary code meets this only through `Runner.hook`."""

import ctypes
import math
import os
import threading
from collections.abc import Callable
from typing import NoReturn

import torch
from msgspec import UNSET
from torch import Tensor

from ...contract.faults import FaultKind, Injection
from ..scheduling.scheduler import Chunk
from ..scheduling.sequence import Sequence
from .canary import CANARY_JOB_ID


class Injector:
    def __init__(self, announce: Callable[[Injection], None]) -> None:
        self._announce = announce
        self._armed: list[Injection] = []
        self._sticky: FaultKind | None = None
        self._is_damaged = False

    def arm(self, injection: Injection | None) -> None:
        self._armed = [*self._armed, injection] if injection else []

    def __call__(self, chunks: list[Chunk], hidden: Tensor) -> None:
        if self._sticky:
            _EFFECTS[self._sticky](hidden)
        if chunks[0].sequence.id == CANARY_JOB_ID:
            # Only the canary feels the injected damage, so that no caller gets a wrong answer from a drill.
            if self._is_damaged:
                hidden.neg_()
            return
        own_rows = hidden.split([stop - start for _, start, stop in chunks])
        for injection in list(self._armed):
            targets = [
                rows
                for chunk, rows in zip(chunks, own_rows, strict=True)
                if _aims_at(injection, chunk.sequence)
            ]
            if targets and injection.seed is None:
                self._armed.remove(injection)
                self._announce(injection)
                self._fire(injection.kind, hidden)
                return  # the next one belongs to the next step
            for rows in targets:
                self._fire(injection.kind, rows)

    def _fire(self, kind: FaultKind, rows: Tensor) -> None:
        if kind == FaultKind.CANARY:
            self._is_damaged = True
            return
        if kind in (FaultKind.ILLEGAL_ADDRESS, FaultKind.DEVICE_ASSERT):
            self._sticky = kind
        _EFFECTS[kind](rows)


def _aims_at(injection: Injection, sequence: Sequence) -> bool:
    return (
        injection.seed in (None, sequence.job.seed)
        and injection.request_id in (UNSET, sequence.request_id)
        and (injection.phase is UNSET or sequence.is_decoding)
    )


def _illegal_address(rows: Tensor) -> None:
    if not rows.is_cuda:
        _raise_cuda_error(700, "an illegal memory access was encountered")
    # A tensor over device memory that nobody has mapped.
    storage = torch._C._construct_storage_from_data_pointer(2**44, rows.device, 2**20)
    torch.empty(0, device=rows.device).set_(storage).fill_(1)


def _device_assert(rows: Tensor) -> None:
    if not rows.is_cuda:
        _raise_cuda_error(710, "device-side assert triggered")
    rows.index_select(0, torch.full((1,), len(rows), device=rows.device))


def _raise_cuda_error(code: int, message: str) -> NoReturn:
    error = torch.AcceleratorError(f"CUDA error: {message} (injected)")
    vars(error)["error_code"] = code
    raise error


def _out_of_memory(rows: Tensor) -> NoReturn:
    raise torch.OutOfMemoryError("out of memory (injected)")


_EFFECTS: dict[FaultKind, Callable[[Tensor], object]] = {
    FaultKind.ILLEGAL_ADDRESS: _illegal_address,
    FaultKind.DEVICE_ASSERT: _device_assert,
    FaultKind.OOM: _out_of_memory,
    FaultKind.HANG: lambda rows: threading.Event().wait(),
    FaultKind.ABORT: lambda rows: os.abort(),
    FaultKind.SEGFAULT: lambda rows: ctypes.string_at(0),
    FaultKind.NAN: lambda rows: rows.fill_(math.nan),
}
