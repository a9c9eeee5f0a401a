"""Decides what each step computes. It handles integers, never tensors.

There is no prefill or decode phase. A step spends one token budget closing the gap between each sequence's
computed and known tokens, so chunking, prefix hits, speculation, preemption and replay share one path.
"""

import bisect
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from ...contract.messages import Load, Tally
from ...contract.model import Capacity
from .budget import Budget
from .pages import PagePool
from .sequence import Picture, Sequence

_REQUEST_SHARE = 1 / 4  # of the slots


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a sequence. Those past its known tokens are drafts."""

    sequence: Sequence
    start: int
    stop: int


@dataclass
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)  # to encode before the chunks run
    num_tokens: int = 0

    @property
    def has_prompts(self) -> bool:
        return any(chunk.sequence.num_uncomputed_tokens > 1 for chunk in self.chunks)


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    pictures_per_step: int = 1
    splits_prompts: bool = True
    caches_prefixes: bool = False
    num_draft_tokens: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity, first_page: int, budget: Budget, config: SchedulerConfig) -> None:
        self.budget = budget
        self.tally = Tally()
        # Newly allocated, and so to be zeroed: a stale NaN would pass any attention mask.
        self.fresh_pages: list[int] = []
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

    def add(self, sequence: Sequence) -> None:
        """Streams that a fault has paused go first, and the shortest replay before longer ones."""
        bisect.insort(
            self._waiting, sequence, key=lambda each: len(each) if each.num_output_tokens else math.inf
        )

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def distrust(self, sequence: Sequence) -> None:
        """Compute this sequence again, and let nobody reuse its pages."""
        self._pages.forget(sequence.pages)
        self._requeue(sequence)

    def schedule(self) -> Step:
        self._num_steps += 1
        self._share_slots()
        self._grow_running()
        step = Step()
        may_overtake = not self.budget.is_shrunk
        for sequence in sorted(self._running, key=self._turn):
            if (
                may_overtake
                and sequence.num_uncomputed_tokens >= self.budget.num_tokens - step.num_tokens > 1
            ):
                may_overtake = False
                self._admit_short_prompts(step)
            self._spend(step, sequence)
        while self._waiting and self._has_room(step) and self._admit(self._waiting[0], step):
            self._spend(step, self._waiting.popleft())
        is_held = any(sequence.waits_for_grammar for sequence in self._running)
        assert step.sequences or self.is_idle or is_held, (
            "a job that the guards admitted does not fit the cache"
        )
        return step

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk was computed and gave finite results."""
        sequence = chunk.sequence
        sequence.note_computed(chunk.start, chunk.stop)
        # The recomputation itself proves nothing of a NaN that only decode steps give.
        if sequence.nan_at is not None and chunk.start >= sequence.nan_at:
            sequence.nan_at, sequence.nan_strikes = None, 0
        num_full = sequence.num_computed_tokens // self._capacity.page_size
        if self._config.caches_prefixes and num_full > sequence.num_published_pages:
            digests = sequence.digests(num_full, self._capacity.page_size)
            for index in range(sequence.num_published_pages, num_full):
                self._pages.publish(sequence.pages[index], digests[index])
            sequence.num_published_pages = num_full

    def note_out_of_memory(self, step: Step) -> None:
        self.budget.shrink_below(step.num_tokens, len(step.sequences))
        for sequence in step.sequences:
            sequence.ran_out_of_memory = True
            sequence.num_ooms_alone += len(step.sequences) == 1 and step.num_tokens <= 1

    def note_fit(self, step: Step) -> None:
        for sequence in step.sequences:
            sequence.ran_out_of_memory, sequence.num_ooms_alone = False, 0
        # If its mates' steps made the budget grow, one that never fits would never be tried in the smallest.
        if not any(sequence.ran_out_of_memory for sequence in self._running):
            self.budget.note_success()

    def _turn(self, sequence: Sequence) -> tuple[bool, int]:
        # Live streams first. When steps are too small for everyone, the longest unserved first.
        if self.budget.is_shrunk or len(self._running) > self.budget.num_tokens:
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
        self.fresh_pages += pages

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
        """They get up to half of a step that a long prompt or replay would fill, but nobody else's slot."""
        limit = (step.num_tokens + self.budget.num_tokens) // 2
        for sequence in list(islice(self._waiting, self._config.max_num_seqs - len(self._running))):
            is_short = step.num_tokens + len(sequence) <= limit and not sequence.job.image_spans
            if is_short and self._has_room(step) and self._admit(sequence, step):
                self._waiting.remove(sequence)
                self._spend(step, sequence)

    def _reusable_digests(self, sequence: Sequence) -> list[bytes]:
        if not self._config.caches_prefixes or sequence.nan_at is not None:
            return []
        # The token before the first one to score or sample must be computed: its logits are needed.
        length = (sequence.next_to_score or len(sequence)) - 1
        return sequence.digests(length // self._capacity.page_size, self._capacity.page_size)

    def _is_computing(self, step: Step, page: int, digest: bytes) -> bool:
        """Whether a twin, such as another choice of the request, is about to publish this very page."""
        size = self._capacity.page_size
        return any(
            start < (page + 1) * size <= min(stop, len(twin) - 1)
            and twin.digests(page + 1, size)[-1] == digest
            for twin, start, stop in step.chunks
        )

    def _spend(self, step: Step, sequence: Sequence) -> None:
        room = self.budget.num_tokens - step.num_tokens
        gap = sequence.num_uncomputed_tokens
        waits_for_room = not self._config.splits_prompts and room < gap <= self.budget.num_tokens
        # Other prompts will make room, but live streams may never.
        if (waits_for_room and step.has_prompts) or sequence.waits_for_grammar or not self._has_room(step):
            return
        start = sequence.num_computed_tokens
        num_pictures = len(step.pictures)
        stop = self._encode_within(step, sequence, start, start + min(gap + len(sequence.draft_ids), room))
        if stop > start:
            step.chunks.append(Chunk(sequence, start, stop))
            step.num_tokens += stop - start
        if stop > start or len(step.pictures) > num_pictures:
            step.sequences.append(sequence)
            sequence.last_step = self._num_steps

    def _encode_within(self, step: Step, sequence: Sequence, start: int, stop: int) -> int:
        """Plan the encoding that these positions need; return how far they can go with it."""
        spans = sequence.job.image_spans if sequence.cross_attends else sequence.spans_within(start, stop)
        for span in spans:
            picture = sequence.pictures[span.key]
            if picture.features is not None or picture in step.pictures:
                continue
            if len(step.pictures) >= (1 if self.budget.is_shrunk else self._config.pictures_per_step):
                return start if sequence.cross_attends else span.start
            step.pictures.append(picture)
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
