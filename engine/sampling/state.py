"""All that the sampler knows of a choice: its job, and its tokens so far."""

import copy
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...contract.jobs import Job
from .bad_words import BadWords, index_bad_words
from .grammar import Bitmask, pack_bits
from .grammar_pacing import PacedMatcher


class SamplingState:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.token_ids = job.prompt_ids + job.output_ids
        self.matcher: PacedMatcher | None = None
        self.key = object()  # names the choice in caches. Its forks share it
        sampling = job.sampling
        penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        self.penalties: tuple[float, ...] = () if penalties == (1, 0, 0) else penalties
        self._allowed_bitmask: Bitmask | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.job.prompt_ids)

    @property
    def waits_for_grammar(self) -> bool:
        return self.matcher is not None and self.matcher.is_behind

    def add_token(self, token_id: int) -> None:
        """The caller gives it to the matcher."""
        self.token_ids.append(token_id)

    def fork(self) -> Self:
        """A copy that can take tokens without changing this one. The matcher is shared."""
        fork = copy.copy(self)
        fork.token_ids = self.token_ids.copy()
        return fork

    # These are made once, since a list as long as the vocabulary takes milliseconds to convert.

    @cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        bias = self.job.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    def allowed_bitmask(self, num_logits: int) -> Bitmask:
        if self._allowed_bitmask is None:
            self._allowed_bitmask = pack_bits(self.job.sampling.allowed_token_ids or (), num_logits)
        return self._allowed_bitmask

    @cached_property
    def bad_words(self) -> BadWords:
        return index_bad_words(self.job.sampling.bad_words)
