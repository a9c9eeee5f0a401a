"""What the faults so far say about one request, and what progress it takes to outweigh them. No I/O."""

from dataclasses import dataclass
from enum import IntEnum, auto

from ...contract.faults import LONG_RUN_STEPS, FaultKind

_SHORT_RUNS_TOLERATED = 4


class Gain(IntEnum):
    """How a step took a request further."""

    PREFILL = auto()  # more of its prompt or images
    FIRST_TOKEN = auto()  # the token that its prompt or a replay ends in, which says nothing about decoding
    DECODE = auto()


@dataclass(eq=False)
class Evidence:
    """It passes from a request whose caller gave up to that caller's retry."""

    strikes: int = 0  # faults in its steps since it last made real progress
    solo_strikes: int = 0  # the last of those, in a row, of one kind and with no other suspect
    solo_kind: FaultKind | None = None
    num_decode_steps: int = 0
    _furthest: int = 0
    _run_steps: int = 0  # decode steps since its last fault
    _short_runs: int = 0  # faults in a row that each came before a long run

    @property
    def weight(self) -> tuple[int, int, int]:
        return self.solo_strikes, self.strikes, self._short_runs

    def note_fault(self, kind: FaultKind, *, is_alone: bool) -> None:
        streak = self.solo_strikes if self.solo_kind == kind else 0
        self.strikes += 1
        self.solo_strikes, self.solo_kind = streak + 1 if is_alone else 0, kind
        self._run_steps = 0
        # Kills come from outside as often as somebody likes, so their pace shows nothing.
        self._short_runs += kind != FaultKind.KILLED

    def rewind(self, position: int, num_decode_steps: int) -> None:
        """From now on, getting past this place is progress."""
        self._furthest, self.num_decode_steps = position, num_decode_steps

    def note_unhealthy_engine(self) -> None:
        self.solo_strikes = self._short_runs = 0

    def note_progress(self, position: int, gain: Gain) -> bool:
        """Returns whether this is real progress, which wipes the strikes."""
        if position <= self._furthest:
            return False  # a retry that is catching up
        self._furthest = position
        if gain is Gain.DECODE:
            self.num_decode_steps += 1
            self._run_steps += 1
            if self._run_steps >= LONG_RUN_STEPS:
                self._short_runs = 0
        # One that keeps failing after a few tokens must show that it can run for longer.
        if gain is Gain.FIRST_TOKEN or (gain is Gain.DECODE and self._short_runs > _SHORT_RUNS_TOLERATED):
            return False
        self.strikes = self.solo_strikes = 0
        return True
