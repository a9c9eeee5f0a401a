"""The engine faults that one request was present for, and the progress that cancels them."""

from dataclasses import dataclass
from enum import IntEnum, auto

from ...contract.faults import LONG_RUN_STEPS, FaultKind
from ..evidence import Suspected

_SHORT_RUNS_TOLERATED = 4


class ProgressKind(IntEnum):
    """How a step took a request further."""

    PREFILL = auto()  # more of its prompt or images
    FIRST_TOKEN = auto()  # the token that ends its prompt or a replay; it does not show that decoding works
    DECODE = auto()


@dataclass(eq=False)
class FaultHistory:
    """If the caller hangs up and sends the request again, the retry inherits this."""

    num_faults: int = 0  # in its steps, since it last made real progress
    num_solo_faults: int = 0  # how many of the latest of those had one kind and no other suspect
    solo_kind: FaultKind | None = None
    num_decode_steps: int = 0
    _furthest: int = 0
    _run_steps: int = 0  # decode steps since its last fault
    _short_runs: int = 0  # faults in a row that each came within LONG_RUN_STEPS decode steps

    @property
    def severity(self) -> tuple[int, int, int]:
        return self.num_solo_faults, self.num_faults, self._short_runs

    @classmethod
    def of(cls, record: Suspected) -> "FaultHistory":
        return cls(
            record.num_faults,
            record.num_solo_faults,
            record.solo_kind,
            record.num_decode_steps,
            record.position,
        )

    def as_record(self, fingerprint: str) -> Suspected:
        return Suspected(
            fingerprint,
            self.num_faults,
            self.num_solo_faults,
            self.solo_kind,
            self._furthest,
            self.num_decode_steps,
        )

    def note_fault(self, kind: FaultKind, *, is_alone: bool) -> None:
        streak = self.num_solo_faults if self.solo_kind == kind else 0
        self.num_faults += 1
        self.num_solo_faults, self.solo_kind = streak + 1 if is_alone else 0, kind
        self._run_steps = 0
        # Anyone can kill the engine at any pace, so quick kills say nothing about the request.
        self._short_runs += kind != FaultKind.KILLED

    def rewind(self, position: int, num_decode_steps: int) -> None:
        """From now on, getting past `position` counts as progress."""
        self._furthest, self.num_decode_steps = position, num_decode_steps

    def note_unhealthy_engine(self) -> None:
        self.num_solo_faults = self._short_runs = 0

    def note_progress(self, position: int, kind: ProgressKind) -> bool:
        """Returns whether this is real progress, which resets the fault counts."""
        if position <= self._furthest:
            return False  # a retry that has not yet passed the first attempt
        self._furthest = position
        if kind is ProgressKind.FIRST_TOKEN:
            return False
        if kind is ProgressKind.DECODE:
            self.num_decode_steps += 1
            self._run_steps += 1
            if self._run_steps >= LONG_RUN_STEPS:
                self._short_runs = 0
            if self._short_runs > _SHORT_RUNS_TOLERATED:
                return False  # it keeps failing after a few tokens, so only a long run counts
        self.num_faults = self.num_solo_faults = 0
        return True
