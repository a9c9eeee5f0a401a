"""A fast path is used only once it has passed its check, on every rank."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...contract.faults import FaultKind
from ..device.diagnosis import diagnose


@dataclass(frozen=True)
class KernelChecks:
    device: torch.device
    min_over_ranks: Callable[[int], int] = lambda number: number
    may_fall_back: bool = True  # if not, a check that fails raises

    def passes(self, name: str, check: Callable[[], object]) -> bool:
        """Every rank must call this. All get the same answer, so that all take the same path."""
        has_passed = True
        try:
            check()
        except Exception as error:  # kernels, drivers and imports each raise their own types
            if not self.may_fall_back:
                raise
            fault = diagnose(error, self.device)
            if fault.kind not in (FaultKind.EXCEPTION, FaultKind.OOM):
                raise  # this process can no longer use the device, so no other path would work
            print(
                f"The check of {name} failed, so a slower path is used. {fault.cause}",
                file=sys.stderr,
                flush=True,
            )
            has_passed = False
        return bool(self.min_over_ranks(int(has_passed)))
