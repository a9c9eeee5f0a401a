"""What the engine does about the two faults that it can survive: out of memory, and NaN. It has no I/O.

Out of memory: the step is repeated with half the budget, which grows back after some steps that fit.
A sequence is blamed only if it fails several times in a row, alone in the smallest possible step.

NaN: the sequence is computed again in clean pages. It is blamed if it fails again at the same place, or
keeps failing a few tokens on. If a whole step of several requests fails, no cached page is trusted any more,
and the second time the engine is blamed.

The policy steers the scheduler. All else that has to be done, it returns to the loop as a `Remedy`.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from weakref import WeakKeyDictionary

from ..contract.faults import LONG_RUN_STEPS, Fault, FaultKind
from .sampling.outcomes import NoToken, SamplingError
from .scheduling.base import BaseScheduler, Budget
from .scheduling.sequence import Sequence
from .scheduling.step import Chunk, Step

_OOMS_ALONE_TO_BLAME = 5
_FIRST_OOM_PAUSE_S = 0.05
_MAX_STEPS_BEFORE_GROWTH = 64
_NANS_IN_SHORT_RUNS_TO_BLAME = 8


@dataclass
class Remedy:
    survived: Fault | None = None  # to report
    # The sequences to fail, provided that the canary passes.
    culprits: dict[Sequence, Fault] = field(default_factory=dict)
    pause_s: float = 0.0  # before the next step
    fatal: Fault | None = None  # the engine must be replaced


@dataclass
class _NanRecord:
    """A strike is a NaN that counts against the sequence. A whole step of several requests gives none."""

    position: int | None = None  # of its last NaN, until a chunk that starts there or later is finite
    num_strikes: int = 0  # since `position` was last None
    strike_positions: deque[int] = field(default_factory=lambda: deque(maxlen=_NANS_IN_SHORT_RUNS_TO_BLAME))

    @property
    def is_culprit(self) -> bool:
        runs = [later - earlier for earlier, later in pairwise(self.strike_positions)]
        keeps_failing = (
            len(self.strike_positions) == _NANS_IN_SHORT_RUNS_TO_BLAME and max(runs) < LONG_RUN_STEPS
        )
        return self.num_strikes > 1 or keeps_failing


class RecoveryPolicy:
    def __init__(self, scheduler: BaseScheduler) -> None:
        self._scheduler = scheduler
        self._nans: WeakKeyDictionary[Sequence, _NanRecord] = WeakKeyDictionary()
        # The sequences whose last step ran out of memory, with how often in a row each did so alone.
        self._ooms_alone: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._last_step_fitted = True
        self._ooms_paused_for = 0  # the highest count in `_ooms_alone` paused for since a step last fitted
        self._steps_since_resize = 0

    def after_out_of_memory(self, step: Step, cause: str) -> Remedy:
        remedy = Remedy(Fault(FaultKind.OOM, cause, tuple(sequence.id for sequence in step.sequences)))
        self._scheduler.abandon(step)
        self._resize(Budget(max(1, step.num_tokens // 2), max(1, len(step.sequences) // 2)))
        can_split = not step.is_indivisible and self._scheduler.splits_sequences
        is_smallest = len(step.sequences) == 1 and not can_split
        for sequence in step.sequences:
            self._ooms_alone[sequence] = self._ooms_alone.get(sequence, 0) + is_smallest
        first = step.sequences[0]
        count = self._ooms_alone[first]
        if count >= _OOMS_ALONE_TO_BLAME:
            remedy.culprits[first] = Fault(FaultKind.OOM, "it does not fit in memory even alone", (first.id,))
            self._resize(self._scheduler.full_budget)
            self._ooms_paused_for = 0
        elif count > self._ooms_paused_for and not self._last_step_fitted:
            # Nothing fits at all, so another program may be holding the memory for a moment.
            # One pause serves all the sequences that take turns, however many they are.
            self._ooms_paused_for = count
            remedy.pause_s = _FIRST_OOM_PAUSE_S * 2**count
        self._last_step_fitted = False
        return remedy

    def after_step(self, step: Step, errors: dict[Sequence, SamplingError]) -> Remedy:
        """For a step that ran to its end, with what `Scheduler.update` returned."""
        if self._nans:
            self._note_finite([chunk for chunk in step.chunks if chunk.sequence not in errors])
        failed = [chunk for chunk in step.chunks if errors.get(chunk.sequence) is NoToken.NOT_FINITE]
        remedy = (
            self._after_nan(failed, is_whole_step=len(failed) == len(step.chunks)) if failed else Remedy()
        )
        self._note_fit(step)
        return remedy

    def _note_fit(self, step: Step) -> None:
        self._last_step_fitted, self._ooms_paused_for = True, 0
        if self._ooms_alone:
            for sequence in step.sequences:
                self._ooms_alone.pop(sequence, None)
        budget, full = self._scheduler.budget, self._scheduler.full_budget
        # Steps stay small while a sequence that did not fit awaits its turn, so that it is tried alone.
        if budget == full or any(sequence.is_running for sequence in self._ooms_alone):
            return
        self._steps_since_resize += 1
        # Small steps waste the most time, so they grow the soonest.
        if self._steps_since_resize >= min(_MAX_STEPS_BEFORE_GROWTH, 4 * budget.num_tokens):
            num_tokens = min(2 * budget.num_tokens, full.num_tokens)
            self._resize(Budget(num_tokens, min(2 * budget.num_sequences, full.num_sequences)))

    def _resize(self, budget: Budget) -> None:
        self._scheduler.budget = budget
        self._steps_since_resize = 0

    def _note_finite(self, chunks: list[Chunk]) -> None:
        for sequence, start, _ in chunks:
            record = self._nans.get(sequence)
            # A finite recomputation is not enough, since some NaNs appear only in decode steps.
            if record and record.position is not None and start >= record.position:
                record.position, record.num_strikes = None, 0
                sequence.may_reuse_pages = True

    def _after_nan(self, failed: list[Chunk], *, is_whole_step: bool) -> Remedy:
        records = [self._nans.setdefault(chunk.sequence, _NanRecord()) for chunk in failed]
        is_shared = is_whole_step and len({chunk.sequence.request for chunk in failed}) > 1
        if is_shared and any(record.position is not None for record in records):
            return Remedy(
                fatal=Fault(FaultKind.NAN, "logits were not finite twice, in every request of a step")
            )
        if is_shared:
            self._scheduler.forget_all_pages()
        remedy = Remedy(Fault(FaultKind.NAN, "logits were not finite", tuple(c.sequence.id for c in failed)))
        for (sequence, _, stop), record in zip(failed, records, strict=True):
            self._scheduler.recompute(sequence)
            sequence.may_reuse_pages = False
            record.position = min(stop, len(sequence))
            if not is_shared:
                record.num_strikes += 1
                record.strike_positions.append(record.position)
            if record.is_culprit:
                cause = "its logits were not finite, again and again"
                remedy.culprits[sequence] = Fault(FaultKind.NAN, cause, (sequence.id,))
        return remedy
