"""Decides what each step computes, and records its result. It handles integers, never tensors.

There is no prefill or decode phase. A step spends one token budget closing the gap between each sequence's
computed and known tokens, so chunking, prefix hits, speculation, preemption and replay share one path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from ...contract.messages import Load
from ...contract.model import Capacity
from ..sampling.outcomes import SamplingError
from .base import BaseScheduler, Budget
from .page_tables import PageTables
from .pages import PageKeeper, PagePool
from .sequence import Sequence
from .step import Chunk, Result, Step


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    images_per_step: int = 1
    splits_prompts: bool = True
    caches_prefixes: bool = False
    num_draft_tokens: int = 0


class Scheduler(BaseScheduler):
    def __init__(
        self,
        capacity: Capacity,
        first_page: int,
        budget: Budget,
        config: SchedulerConfig,
        keeper: PageKeeper | None = None,
        cross_keeper: PageKeeper | None = None,
    ) -> None:
        super().__init__(budget, config.max_num_seqs)
        self._fresh_pages: list[int] = []  # allocated since the last forward pass
        self._capacity = capacity
        self._config = config
        self._pages = PagePool(range(first_page, first_page + capacity.num_pages), keeper)
        self._tables = PageTables(capacity, self._pages, config.num_draft_tokens)
        self._cross_pages = PagePool(range(1, 1 + capacity.num_cross_pages), cross_keeper)
        self._publishes = config.caches_prefixes or keeper is not None
        self._num_steps = 0

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), max(self._pages.usage, self._cross_pages.usage))

    def inherit_pages(self, heartbeat: Callable[[], None]) -> None:
        def count(num_intact: int, num_damaged: int) -> None:
            self.tally.adopted_pages += num_intact
            self.tally.damaged_pages += num_damaged
            heartbeat()

        self._pages.inherit(count)
        self._cross_pages.inherit(count)

    def forget_all_pages(self) -> None:
        self._pages.forget_all()
        self._cross_pages.forget_all()

    def add(self, sequence: Sequence) -> None:
        if not self._config.caches_prefixes:
            # Its pages are published only for its own replay.
            job = sequence.job
            sequence.cache_salt = repr((sequence.request, job.seed, job.choice_index, job.cache_salt))
        super().add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.is_running and not self._config.caches_prefixes:
            self._forget_pages(sequence)
        super().remove(sequence)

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
                self._admit_short_prompts(step, sequence)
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
        with_new_images = [
            each for each, _, _ in result.step.chunks if each.cross_pages and not each.has_cross_states
        ]
        errors = super().update(result)
        if result.step.chunks:
            self._fresh_pages.clear()
        for sequence, start, stop in result.step.chunks:
            if sequence not in errors:
                self._tables.advance(sequence, start, stop, publishes=self._publishes)
        for sequence in with_new_images:
            if self._publishes and sequence not in errors:
                pages = sequence.cross_pages
                for page, digest in zip(pages, sequence.cross_digests(len(pages)), strict=True):
                    self._cross_pages.publish(page, digest)
        self._pages.keeper.commit()
        self._cross_pages.keeper.commit()
        return errors

    def _priority(self, sequence: Sequence) -> tuple[bool, int]:
        # Decoding goes first. If a step cannot hold every sequence, the longest waiting go first.
        if self._is_short_of_memory or len(self._running) > self.budget.num_tokens:
            return False, sequence.last_step
        if sequence.job.image_spans and self._num_steps % 2 and self._is_crowded_out(sequence):
            return False, sequence.last_step - self._num_steps  # negative, so before the decodes
        return sequence.num_uncomputed_tokens > 1, 0

    def _is_crowded_out(self, sequence: Sequence) -> bool:
        """Whether decodes may never leave room for its image. The two then go first in turn."""
        others = (len(self._running) - 1) * (1 + self._config.num_draft_tokens)
        return sequence.min_chunk_tokens > max(1, self.budget.num_tokens - others)

    def _has_room(self, step: Step) -> bool:
        return step.num_tokens < self.budget.num_tokens and len(step.sequences) < self.budget.num_sequences

    def _grow_running(self) -> None:
        """Give each running sequence its next page, preempting the youngest when there is none."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            num_missing = self._tables.num_missing(sequence)
            if num_missing > self._pages.num_free:
                self._requeue(self._running[-1])
                self.tally.preemptions += 1
                continue
            if num_missing:
                self._fresh_pages += self._tables.allocate(sequence)
            index += 1

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Reserve pages for all of its known tokens, so that a half-computed prompt is not thrown away."""
        if len(self._running) >= self._config.max_num_seqs:
            return False
        num_images = len(sequence.job.image_spans) if sequence.cross_attends else 0
        num_cross_pages = self._capacity.cross_pages_for(num_images)
        known_cross = self._find_cross_pages(sequence, num_cross_pages)
        digests = self._reusable_digests(sequence)
        prefix = self._tables.find(digests)
        shared = prefix.num_shared_pages
        if (
            not self._cross_pages.can_supply(known_cross, num_cross_pages - len(known_cross))
            or not self._tables.can_admit(sequence, prefix)
            or (shared < len(digests) and self._is_computing(step, shared, digests[shared]))
        ):
            return False
        self._tables.admit(sequence, prefix)
        self._fresh_pages += self._tables.allocate(sequence)
        self._cross_pages.hold(known_cross)
        sequence.cross_pages = known_cross or self._cross_pages.allocate(num_cross_pages)
        sequence.has_cross_states = bool(known_cross)
        if self._config.caches_prefixes and sequence.num_output_tokens == 0 and not sequence.is_canary:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.tally.prefix_queries += len(sequence)
            self.tally.prefix_hits += sequence.num_cached_tokens
        self._running.append(sequence)
        sequence.is_running = True
        return True

    def _admit_short_prompts(self, step: Step, overtaken: Sequence) -> None:
        """Give short prompts up to half of a step that a long one would fill.

        It looks only as far down the queue as `max_num_seqs` has room, so none takes an earlier one's place.
        """
        budget = self.budget.num_tokens
        limit = min((step.num_tokens + budget) // 2, budget - overtaken.min_chunk_tokens)
        for sequence in list(islice(self._waiting, self._config.max_num_seqs - len(self._running))):
            is_short = step.num_tokens + len(sequence) <= limit and not sequence.job.image_spans
            if is_short and self._has_room(step) and self._admit(sequence, step):
                self._waiting.remove(sequence)
                self._add_to_step(step, sequence)

    def _find_cross_pages(self, sequence: Sequence, count: int) -> list[int]:
        """All of them or none, since one pass writes them all."""
        if not count or not sequence.may_reuse_pages:
            return []
        pages = self._cross_pages.find(sequence.cross_digests(count))
        return pages if len(pages) == count else []

    def _reusable_digests(self, sequence: Sequence) -> list[bytes]:
        if not self._publishes or not sequence.may_reuse_pages:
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
        stop = start + min(gap + len(sequence.draft_ids), room)
        if self._publishes and self._config.splits_prompts:
            stop = self._tables.checkpoint_stop(sequence, stop)
        stop = self._whole_image_stop(step, sequence, stop)
        if stop == start:
            return
        stop = self._add_images(step, sequence, start, stop)
        if stop > start:
            step.chunks.append(Chunk(sequence, start, stop))
            step.num_tokens += stop - start
        if stop > start or len(step.images) > num_images:
            step.sequences.append(sequence)
            sequence.last_step = self._num_steps

    def _whole_image_stop(self, step: Step, sequence: Sequence, stop: int) -> int:
        """Move a chunk's end out of a bidirectional image.

        A chunk may begin inside one, after a prefix hit: the cached keys were computed with all of it.
        """
        if sequence.earliest_stop(stop - 1) == stop:
            return stop
        (span,) = sequence.spans_within(stop - 1, stop)
        start = sequence.num_computed_tokens
        # The guards admit no image beyond the full budget, but one that memory has lowered must give way.
        if span.start <= start and not step.sequences:
            return span.stop
        return max(start, span.start)

    def _add_images(self, step: Step, sequence: Sequence, start: int, stop: int) -> int:
        """Add the images that these positions need. Returns the position up to which all are covered."""
        if sequence.cross_attends and sequence.has_cross_states:
            return stop
        spans = sequence.job.image_spans if sequence.cross_attends else sequence.spans_within(start, stop)
        for span in spans:
            image = sequence.images[span.key]
            if image.features is not None or image in step.images:
                continue
            if len(step.images) >= (1 if self._is_short_of_memory else self._config.images_per_step):
                return start if sequence.cross_attends else span.start
            step.images.append(image)
        return stop

    def _forget_pages(self, sequence: Sequence) -> None:
        self._tables.forget(sequence)
        self._cross_pages.forget(sequence.cross_pages)

    def _free_pages(self, sequence: Sequence) -> None:
        self._tables.release(sequence)
        self._cross_pages.release(sequence.cross_pages)
        sequence.cross_pages, sequence.has_cross_states = [], False
