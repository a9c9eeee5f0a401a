"""What every scheduler does, whoever manages the KV cache: the queue, fair shares, and a step's results."""

import bisect
import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from ...contract.messages import Load, Tally
from ..sampling.grammar import GrammarError
from ..sampling.outcomes import SamplingError
from .sequence import Sequence
from .step import Chunk, ChunkResult, Result, Step

_REQUEST_SHARE = 1 / 4  # of `max_num_seqs`, which one request may keep while others wait


class Budget(NamedTuple):
    """How large a step may be."""

    num_tokens: int
    num_sequences: int


class BaseScheduler(ABC):
    splits_sequences = True  # if so, the smallest step is one token, and otherwise one sequence

    def __init__(self, budget: Budget, max_num_seqs: int) -> None:
        self.full_budget = budget
        self.budget = budget  # the recovery policy lowers it when memory runs out
        self.tally = Tally()
        self._max_num_seqs = max_num_seqs
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    @property
    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def schedule(self) -> Step: ...

    @abstractmethod
    def _forget_pages(self, sequence: Sequence) -> None:
        """Take a running sequence's pages out of the prefix cache."""

    @abstractmethod
    def _free_pages(self, sequence: Sequence) -> None: ...

    def inherit_pages(self, heartbeat: Callable[[], None]) -> None:  # noqa: B027
        """Take in the pages that earlier engines have kept, if any. The last of them must be dead.

        `schedule` checks them when they are wanted, and calls `heartbeat` so as not to seem hung.
        """

    def forget_all_pages(self) -> None:  # noqa: B027
        """Let neither a later sequence nor a later engine reuse what has been computed so far."""

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._waiting

    @property
    def _is_short_of_memory(self) -> bool:
        return self.budget != self.full_budget

    def take_tally(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        return tally

    def add(self, sequence: Sequence) -> None:
        """The canary and the replies that a restart interrupted go before new prompts, the shortest first."""

        def rank(each: Sequence) -> float:
            return len(each) if each.num_output_tokens or each.is_canary else math.inf

        bisect.insort(self._waiting, sequence, key=rank)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Compute this sequence and its images again, and let no other reuse its pages."""
        self._forget_pages(sequence)
        self._requeue(sequence)
        for image in sequence.images.values():
            if image.unit.pixels is not None:
                image.features = None

    def update(self, result: Result) -> dict[Sequence, SamplingError]:
        """Record what a step gave. Returns the sequences that could not get their next token."""
        step, errors = result.step, {}
        for image in step.images:
            image.features = result.features[image.key]
        for chunk, chunk_result in zip(step.chunks, result.chunks, strict=True):
            if error := self._record(chunk, chunk_result):
                errors[chunk.sequence] = error
            else:
                chunk.sequence.note_computed(chunk.start, chunk.stop)
        return errors

    def set_drafts(self, drafts: dict[Sequence, list[int]]) -> None:
        for sequence, draft_ids in drafts.items():
            sequence.draft_ids = draft_ids

    def abandon(self, step: Step) -> None:
        """For a step that raised an error. Its work will be scheduled again, without the drafts."""
        for sequence in step.sequences:
            sequence.draft_ids = []
            if sequence.matcher and sequence.matcher.num_tokens > sequence.num_output_tokens:
                sequence.matcher.rewind(sequence.token_ids[len(sequence.job.prompt_ids) :])

    def _record(self, chunk: Chunk, result: ChunkResult) -> SamplingError | None:
        sequence = chunk.sequence
        if sequence.draft_ids:
            self.tally.draft_tokens += len(chunk.draft_ids)
            self.tally.accepted_tokens += len(result.tokens[1:])
            sequence.draft_ids = []
        sequence.has_cross_states = True
        if result.prompt_scores:
            sequence.add_prompt_scores(result.prompt_scores)
        if result.tokens:
            try:
                sequence.extend(result.tokens)
            except GrammarError as error:
                return error
        elif result.embedding:
            sequence.finish_with(result.embedding)
        elif sequence.job.max_tokens == 0 and chunk.stop == len(sequence) and not result.error:
            sequence.finish_reason = "length"
        return result.error

    def _share_slots(self) -> None:
        """A request with many choices or prompts runs more than its share only while no other is waiting."""
        if not self._waiting:
            return
        share = max(2, int(self._max_num_seqs * _REQUEST_SHARE))
        counts: Counter[tuple[str, str]] = Counter()
        surplus = set()
        for sequence in (*self._running, *self._waiting):
            counts[sequence.request] += 1
            if counts[sequence.request] > share:
                surplus.add(sequence)
        entitled = [sequence for sequence in self._waiting if sequence not in surplus]
        if not surplus or not entitled:
            return
        num_missing = max(0, len(self._running) + len(entitled) - self._max_num_seqs)
        for sequence in [each for each in reversed(self._running) if each in surplus][:num_missing]:
            self._requeue(sequence)
            self.tally.preemptions += 1
        self._waiting = deque(entitled + [sequence for sequence in self._waiting if sequence in surplus])

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_pages(sequence)
        sequence.is_running, sequence.num_computed_tokens, sequence.draft_ids = False, 0, []
