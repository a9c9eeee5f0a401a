"""A job in progress. A new engine can rebuild all of it from the job."""

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...contract.arrays import Array
from ...contract.images import ImageSpan, ImageUnit
from ...contract.jobs import FinishReason, Job, Output, Score
from ..sampling.outcomes import Sampled
from ..sampling.state import SamplingState

CANARY_JOB_ID = -1


@dataclass(eq=False)
class ImageInput:
    """An image unit, shared by the sequences that show it."""

    key: str
    unit: ImageUnit
    features: Array | None


class Sequence(SamplingState):
    def __init__(
        self,
        job_id: int,
        job: Job,
        images: Mapping[str, ImageInput] | None = None,
        prompt_positions: NDArray[np.int64] | None = None,
        cross_attends: bool = False,
        fingerprint: str = "",
        request_id: str = "",
    ) -> None:
        super().__init__(job)
        self.id = job_id
        self.is_canary = job_id == CANARY_JOB_ID
        self.request_id = request_id
        self.request = request_id, fingerprint  # callers may give two requests one id
        self.images = images or {}
        self.prompt_positions = prompt_positions
        self.cross_attends = cross_attends and bool(job.image_spans)
        self.draft_ids: list[int] = []
        self.next_to_score = job.next_to_score
        self.finish_reason: FinishReason | None = None

        self.is_running = False
        self.pages: list[int] = []  # of the first group of layers. `page_tables.py` manages all these
        self.other_pages: list[list[int]] = []  # of each later group
        self.state: list[int] = []  # the pages of its recurrent state after the computed tokens
        self.next_state: list[int] = []  # where its next step writes that state
        self.is_at_checkpoint = False  # if so, others may read `state`
        self.passing_checkpoint: bytes | None = None  # the digest of one that its next will replace
        self.next_lasting_checkpoint = 0  # the position from which one stays in the prefix cache again
        self.num_shared_tokens = 0  # where it parts from the sequences in the prefix cache
        self.cross_pages: list[int] = []
        self.num_computed_tokens = 0
        self.num_cached_tokens = 0
        self.num_published_pages = 0
        self.has_cross_states = False  # whether `cross_pages` hold its images' keys and values yet
        self.may_reuse_pages = True  # from the prefix cache
        self.cache_salt = job.cache_salt
        self.last_step = 0

        self._digests: list[bytes] = []
        self._unreported = Output(job_id, 0)

    @property
    def tables(self) -> list[list[int]]:
        return [self.pages, *self.other_pages]

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether its prompt, and any tokens replayed after a restart, have been computed."""
        return self.num_uncomputed_tokens == 1 and self.num_output_tokens > len(self.job.output_ids)

    def spans_within(self, start: int, stop: int) -> list[ImageSpan]:
        if start >= len(self.job.prompt_ids):
            return []
        return [span for span in self.job.image_spans if span.start < stop and start < span.stop]

    def earliest_stop(self, position: int) -> int:
        """Where a chunk that holds this position may end. A bidirectional image is computed to its end."""
        spans = self.spans_within(position, position + 1)
        return spans[0].stop if spans and spans[0].is_bidirectional else position + 1

    @property
    def min_chunk_tokens(self) -> int:
        return self.earliest_stop(self.num_computed_tokens) - self.num_computed_tokens

    def extend(self, tokens: list[Sampled]) -> None:
        """Take a step's tokens, one or more. Raises GrammarError if the grammar cannot go on."""
        for token_id, score in tokens:
            self.add_token(token_id)
            self._unreported.token_ids.append(token_id)
            if score is not None:
                self._unreported.scores.append(score)
        if self.token_ids[-1] in self.job.stop_token_ids:
            self.finish_reason = "stop"
            return
        # The matcher has already seen the tokens that were drafts.
        if self.matcher and self.matcher.num_tokens < self.num_output_tokens:
            self.matcher.accept(self.token_ids[-1])
        self.finish_if_complete()

    def finish_if_complete(self) -> None:
        if self.waits_for_grammar:
            return
        if self.matcher and self.matcher.is_finished:
            self.finish_reason = "stop"
        elif self.num_output_tokens and len(self) >= self.job.max_length:
            self.finish_reason = "length"

    def finish_with(self, embedding: bytes) -> None:
        self._unreported.embedding, self.finish_reason = embedding, "stop"

    def add_prompt_scores(self, scores: list[Score]) -> None:
        assert self.next_to_score is not None
        self._unreported.prompt_scores += scores
        self.next_to_score += len(scores)
        if self.next_to_score == len(self.job.prompt_ids):
            self.next_to_score = None

    def note_computed(self, start: int, stop: int) -> None:
        self._unreported.start = start
        # Of the drafts, only those that became tokens count.
        self.num_computed_tokens = min(stop, len(self) - 1)

    def take_output(self) -> Output:
        output, self._unreported = self._unreported, Output(self.id, 0, start=self.num_computed_tokens)
        output.num_computed_tokens = self.num_computed_tokens
        output.num_cached_tokens = self.num_cached_tokens
        output.finish_reason = self.finish_reason
        return output

    def positions(self, start: int, stop: int) -> NDArray[np.int64]:
        """Rotary positions [axes, length]. Most families have one axis."""
        if self.prompt_positions is None:
            return np.arange(start, stop)[None]
        num_axes, length = self.prompt_positions.shape
        later = np.arange(max(start, length), stop) - length + self.prompt_positions.max() + 1
        return np.hstack([self.prompt_positions[:, start:stop], np.tile(later, (num_axes, 1))])

    def digests(self, num_pages: int, page_size: int) -> list[bytes]:
        """For each of the first pages, a hash of everything that its keys and values depend on."""
        for page in range(len(self._digests), num_pages):
            self._digests.append(self.digest_up_to((page + 1) * page_size, page_size))
        return self._digests[:num_pages]

    def digest_up_to(self, stop: int, page_size: int) -> bytes:
        """The digest of the page that ends with this many tokens, full or not."""
        page = (stop - 1) // page_size
        if len(self._digests) < page:
            self.digests(page, page_size)
        start = page * page_size
        # Under cross-attention even the tokens before an image depend on it.
        spans = self.job.image_spans if self.cross_attends and page == 0 else self.spans_within(start, stop)
        digest = hashlib.sha256(self._digests[page - 1] if page else _hash(self.cache_salt))
        digest.update(array("q", self.token_ids[start:stop]))
        digest.update(_hash("".join(f"{span.key}@{span.start};" for span in spans)))
        return digest.digest()

    def cross_digests(self, num_pages: int) -> list[bytes]:
        """The same for its cross-attention pages, whose rows are in an order that depends on every image."""
        images = [(span.key, span.geometry) for span in self.job.image_spans]
        return [_hash(repr((self.cache_salt, images, page))) for page in range(num_pages)]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
