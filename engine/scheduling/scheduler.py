"""Decides what each step computes, and records its result. It handles integers, never tensors.

There is no prefill or decode phase. A step spends one token budget closing the gap between each sequence's
computed and known tokens, so chunking, prefix hits, speculation, preemption and replay share one path.
"""

import bisect
import math
from collections import Counter, deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ...contract.messages import Load, Tally
from ...contract.model import Capacity
from ..sampling.grammar import GrammarError
from ..sampling.outcomes import SamplingError
from .pages import PagePool
from .sequence import Sequence
from .step import Chunk, ChunkResult, Result, Step

_REQUEST_SHARE = 1 / 4  # of `max_num_seqs`, which one request may keep while others wait


class Budget(NamedTuple):
    """How large a step may be."""

    num_tokens: int
    num_sequences: int


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    images_per_step: int = 1
    splits_prompts: bool = True
    caches_prefixes: bool = False
    num_draft_tokens: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity, first_page: int, budget: Budget, config: SchedulerConfig) -> None:
        self.full_budget = budget
        self.budget = budget  # the recovery policy lowers it when memory runs out
        self.tally = Tally()
        self._fresh_pages: list[int] = []  # allocated since the last forward pass
        self._capacity = capacity
        self._config = config
        self._pages = PagePool(range(first_page, first_page + capacity.num_pages))
        self._cross_pages = PagePool(range(1, 1 + capacity.num_cross_pages))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._num_steps = 0

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), max(self._pages.usage, self._cross_pages.usage))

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
        """Replies that a restart interrupted go before new prompts, the shortest first."""
        bisect.insort(
            self._waiting, sequence, key=lambda each: len(each) if each.num_output_tokens else math.inf
        )

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Compute this sequence and its images again, and let no other reuse its pages."""
        self._pages.forget(sequence.pages)
        self._requeue(sequence)
        for image in sequence.images.values():
            if image.unit.pixels is not None:
                image.features = None

    def schedule(self) -> Step:
        self._num_steps += 1
        self._share_slots()
        self._grow_running()
        step = Step()
        may_overtake = not self._is_short_of_memory
        for sequence in sorted(self._running, key=self._priority):
            if (
                may_overtake
                and sequence.num_uncomputed_tokens >= self.budget.num_tokens - step.num_tokens > 1
            ):
                may_overtake = False
                self._admit_short_prompts(step)
            self._add_to_step(step, sequence)
        while self._waiting and self._has_room(step) and self._admit(self._waiting[0], step):
            self._add_to_step(step, self._waiting.popleft())
        awaits_grammar = any(sequence.waits_for_grammar for sequence in self._running)
        assert step.sequences or self.is_idle or awaits_grammar, (
            "a job that the guards admitted does not fit the cache"
        )
        step.fresh_pages = self._fresh_pages.copy()
        return step

    def update(self, result: Result) -> dict[Sequence, SamplingError]:
        """Record what a step gave. Returns the sequences that could not get their next token."""
        step, errors = result.step, {}
        for image in step.images:
            image.features = result.features[image.key]
        if step.chunks:
            self._fresh_pages.clear()
        for chunk, chunk_result in zip(step.chunks, result.chunks, strict=True):
            if error := self._record(chunk, chunk_result):
                errors[chunk.sequence] = error
            else:
                chunk.sequence.note_computed(chunk.start, chunk.stop)
                self._publish_full_pages(chunk.sequence)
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
        elif sequence.job.max_tokens == 0 and chunk.stop == len(sequence) and not result.error:
            sequence.finish_reason = "length"
        return result.error

    def _publish_full_pages(self, sequence: Sequence) -> None:
        num_full = sequence.num_computed_tokens // self._capacity.page_size
        if self._config.caches_prefixes and num_full > sequence.num_published_pages:
            digests = sequence.digests(num_full, self._capacity.page_size)
            for index in range(sequence.num_published_pages, num_full):
                self._pages.publish(sequence.pages[index], digests[index])
            sequence.num_published_pages = num_full

    def _priority(self, sequence: Sequence) -> tuple[bool, int]:
        # Decoding goes first. If a step cannot hold every sequence, the longest waiting go first.
        if self._is_short_of_memory or len(self._running) > self.budget.num_tokens:
            return False, sequence.last_step
        return sequence.num_uncomputed_tokens > 1, 0

    def _has_room(self, step: Step) -> bool:
        return step.num_tokens < self.budget.num_tokens and len(step.sequences) < self.budget.num_sequences

    def _pages_missing(self, sequence: Sequence) -> int:
        # Room to verify this step's drafts and to compute the next step's.
        length = min(len(sequence) + 2 * self._config.num_draft_tokens, sequence.job.max_length)
        return self._capacity.pages_for(length) - len(sequence.pages)

    def _allocate(self, sequence: Sequence) -> None:
        pages = self._pages.allocate(self._pages_missing(sequence))
        sequence.pages += pages
        self._fresh_pages += pages

    def _share_slots(self) -> None:
        """A request with many choices or prompts runs more than its share only while no other is waiting."""
        if not self._waiting:
            return
        share = max(2, int(self._config.max_num_seqs * _REQUEST_SHARE))
        counts: Counter[tuple[str, str]] = Counter()
        surplus = set()
        for sequence in (*self._running, *self._waiting):
            counts[sequence.request] += 1
            if counts[sequence.request] > share:
                surplus.add(sequence)
        entitled = [sequence for sequence in self._waiting if sequence not in surplus]
        if not surplus or not entitled:
            return
        num_missing = max(0, len(self._running) + len(entitled) - self._config.max_num_seqs)
        for sequence in [each for each in reversed(self._running) if each in surplus][:num_missing]:
            self._requeue(sequence)
            self.tally.preemptions += 1
        self._waiting = deque(entitled + [sequence for sequence in self._waiting if sequence in surplus])

    def _grow_running(self) -> None:
        """Give each running sequence its next page, preempting the youngest when there is none."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            if self._pages_missing(sequence) > self._pages.num_free:
                self._requeue(self._running[-1])
                self.tally.preemptions += 1
                continue
            self._allocate(sequence)
            index += 1

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Reserve pages for all of its known tokens, so that a half-computed prompt is not thrown away."""
        if len(self._running) >= self._config.max_num_seqs:
            return False
        num_images = len(sequence.job.image_spans) if sequence.cross_attends else 0
        num_cross_pages = self._capacity.cross_pages_for(num_images)
        digests = self._reusable_digests(sequence)
        known = self._pages.find(digests)
        if (
            num_cross_pages > self._cross_pages.num_free
            or not self._pages.can_supply(known, self._pages_missing(sequence) - len(known))
            or (len(known) < len(digests) and self._is_computing(step, len(known), digests[len(known)]))
        ):
            return False
        self._pages.hold(known)
        sequence.pages = known
        sequence.num_published_pages = len(known)
        sequence.num_computed_tokens = len(known) * self._capacity.page_size
        self._allocate(sequence)
        sequence.cross_pages = self._cross_pages.allocate(num_cross_pages)
        if self._config.caches_prefixes and sequence.num_output_tokens == 0:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.tally.prefix_queries += len(sequence)
            self.tally.prefix_hits += sequence.num_cached_tokens
        self._running.append(sequence)
        return True

    def _admit_short_prompts(self, step: Step) -> None:
        """Give short prompts up to half of a step that a long one would fill.

        Only those are considered that `max_num_seqs` has room for, counting all who wait before them.
        """
        limit = (step.num_tokens + self.budget.num_tokens) // 2
        for sequence in list(islice(self._waiting, self._config.max_num_seqs - len(self._running))):
            is_short = step.num_tokens + len(sequence) <= limit and not sequence.job.image_spans
            if is_short and self._has_room(step) and self._admit(sequence, step):
                self._waiting.remove(sequence)
                self._add_to_step(step, sequence)

    def _reusable_digests(self, sequence: Sequence) -> list[bytes]:
        if not self._config.caches_prefixes or not sequence.may_reuse_pages:
            return []
        # The token before the first one to score or sample must be computed: its logits are needed.
        length = (sequence.next_to_score or len(sequence)) - 1
        return sequence.digests(length // self._capacity.page_size, self._capacity.page_size)

    def _is_computing(self, step: Step, page: int, digest: bytes) -> bool:
        """Whether this step computes the same page for another sequence, such as another choice."""
        size = self._capacity.page_size
        return any(
            start < (page + 1) * size <= min(stop, len(other) - 1)
            and other.digests(page + 1, size)[-1] == digest
            for other, start, stop in step.chunks
        )

    def _add_to_step(self, step: Step, sequence: Sequence) -> None:
        room = self.budget.num_tokens - step.num_tokens
        gap = sequence.num_uncomputed_tokens
        waits_for_room = not self._config.splits_prompts and room < gap <= self.budget.num_tokens
        # An unsplit prompt waits for other prompts to finish, but not for decoding, which may never end.
        if (waits_for_room and step.has_prompts) or sequence.waits_for_grammar or not self._has_room(step):
            return
        start = sequence.num_computed_tokens
        num_images = len(step.images)
        stop = self._add_images(step, sequence, start, start + min(gap + len(sequence.draft_ids), room))
        if stop > start:
            step.chunks.append(Chunk(sequence, start, stop))
            step.num_tokens += stop - start
        if stop > start or len(step.images) > num_images:
            step.sequences.append(sequence)
            sequence.last_step = self._num_steps

    def _add_images(self, step: Step, sequence: Sequence, start: int, stop: int) -> int:
        """Add the images that these positions need. Returns the position up to which all are covered."""
        spans = sequence.job.image_spans if sequence.cross_attends else sequence.spans_within(start, stop)
        for span in spans:
            image = sequence.images[span.key]
            if image.features is not None or image in step.images:
                continue
            if len(step.images) >= (1 if self._is_short_of_memory else self._config.images_per_step):
                return start if sequence.cross_attends else span.start
            step.images.append(image)
        return stop

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pages.release(sequence.pages)
        self._cross_pages.release(sequence.cross_pages)
        sequence.pages, sequence.cross_pages, sequence.draft_ids = [], [], []
        sequence.num_computed_tokens = 0
        sequence.has_cross_states = False
