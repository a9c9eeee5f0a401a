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
    least: Callable[[int], int] = lambda number: number  # of all the ranks' numbers
    may_fall_back: bool = True  # if not, a check that fails raises

    def passes(self, name: str, check: Callable[[], object]) -> bool:
        """Ranks must call this together, and get the same answer, so that they stay in step."""
        has_passed = True
        try:
            check()
        except Exception as error:  # a kernel, a driver or an import: each has its own types
            if not self.may_fall_back:
                raise
            fault = diagnose(error, self.device)
            if fault.kind not in (FaultKind.EXCEPTION, FaultKind.OOM):
                raise  # the device is lost to this process, so there is nothing to fall back to
            print(
                f"The check of {name} failed, so a slower path is used. {fault.cause}",
                file=sys.stderr,
                flush=True,
            )
            has_passed = False
        return bool(self.least(int(has_passed)))
