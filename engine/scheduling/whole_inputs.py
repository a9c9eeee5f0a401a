"""The scheduler for encoders. Every token sees the whole input, so none is split and nothing is cached."""

from ...contract.messages import Load
from .base import BaseScheduler
from .sequence import Sequence
from .step import Chunk, Step


class WholeInputScheduler(BaseScheduler):
    splits_sequences = False

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting))

    def schedule(self) -> Step:
        """A sequence is still running only if its step ran out of memory. Those take turns, and go first."""
        self._share_slots()
        step = Step()
        for sequence in self._running:
            self._add_if_room(step, sequence)
        while self._waiting and len(self._running) < self._max_num_seqs:
            if not self._add_if_room(step, self._waiting[0]):
                break
            self._running.append(self._waiting.popleft())
        self._running.sort(key=set(step.sequences).__contains__)
        return step

    def _add_if_room(self, step: Step, sequence: Sequence) -> bool:
        """One input always fits, however long it is."""
        is_full = len(step.sequences) >= self.budget.num_sequences
        if step.sequences and (is_full or step.num_tokens + len(sequence) > self.budget.num_tokens):
            return False
        sequence.is_running = True
        step.sequences.append(sequence)
        step.chunks.append(Chunk(sequence, 0, len(sequence)))
        step.num_tokens += len(sequence)
        return True

    def _forget_pages(self, sequence: Sequence) -> None:
        """It has none."""

    def _free_pages(self, sequence: Sequence) -> None:
        """It has none."""
