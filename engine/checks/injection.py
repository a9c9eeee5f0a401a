"""Decides when and whom an injected fault hits, for --enable-fault-injection. `faults/` causes them."""

from collections.abc import Callable
from importlib import import_module

from msgspec import UNSET
from torch import Tensor

from ...contract.faults import INJECTABLE_KINDS, FaultKind, Injection, Symptom
from ..scheduling.sequence import Sequence
from ..scheduling.step import Chunk
from . import faults

_INJECT: dict[FaultKind, Callable[[Tensor], None]] = {
    kind: import_module(f"{faults.__name__}.{kind}").inject for kind in INJECTABLE_KINDS
}


class Injector:
    """The runner calls it after each forward pass."""

    def __init__(
        self, announce: Callable[[Injection], None], scribble: Callable[[list[int]], bool] | None = None
    ) -> None:
        """`scribble` damages one of some pages, and says whether any of them was kept."""
        self._announce = announce
        self._scribble = scribble
        self._armed: list[Injection] = []
        self._sticky: FaultKind | None = None  # repeats in every later step, as a CUDA error does
        self._silent: FaultKind | None = None

    def arm(self, injection: Injection | None) -> None:
        self._armed = [*self._armed, injection] if injection else []

    def __call__(self, chunks: list[Chunk], own_rows: tuple[Tensor, ...]) -> None:
        """`own_rows` are each chunk's rows of the model's output."""
        if self._sticky:
            _INJECT[self._sticky](own_rows[0])
        rows_of = {chunk.sequence: rows for chunk, rows in zip(chunks, own_rows, strict=True)}
        for sequence, rows in rows_of.items():
            # Only the canary gets wrong answers, so that injecting them harms no caller.
            if self._silent and sequence.is_canary:
                _INJECT[self._silent](rows)
        has_fired_once = False  # at most one one-time fault fires in a step
        for injection in list(self._armed):
            targets = [sequence for sequence in rows_of if _aims_at(injection, sequence)]
            if injection.seed is not None:
                for sequence in targets:
                    self._fire(injection.kind, rows_of[sequence], targets)
            elif targets and not has_fired_once:
                has_fired_once = True
                self._armed.remove(injection)
                self._announce(injection)
                for rows in own_rows:
                    self._fire(injection.kind, rows, targets)

    def _fire(self, kind: FaultKind, rows: Tensor, targets: list[Sequence]) -> None:
        if kind is FaultKind.SCRIBBLE and self._scribble:
            for sequence in targets:
                if self._scribble(sequence.pages):
                    break
        if kind.traits.symptom is Symptom.WRONG_ANSWER:
            self._silent = kind
            return
        if kind.traits.cuda_code:
            self._sticky = kind
        _INJECT[kind](rows)


def _aims_at(injection: Injection, sequence: Sequence) -> bool:
    return (
        not sequence.is_canary
        and injection.seed in (None, sequence.job.seed)
        and injection.request_id in (UNSET, sequence.request_id)
        and (injection.phase is UNSET or sequence.is_decoding)
    )
