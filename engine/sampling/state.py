"""All that the sampler knows of a choice: its job, and its tokens so far."""

import copy
from collections import Counter
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...contract.jobs import Job
from .bad_words import BadWords, index_bad_words
from .grammar_pacing import PacedMatcher


class SamplingState:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.token_ids = job.prompt_ids + job.output_ids
        self.output_counts = Counter(job.output_ids)
        self.matcher: PacedMatcher | None = None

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
        self.output_counts[token_id] += 1

    def fork(self) -> Self:
        """A copy that can take tokens without changing this one. The matcher is shared."""
        fork = copy.copy(self)
        fork.token_ids, fork.output_counts = self.token_ids.copy(), self.output_counts.copy()
        return fork

    # These are made once, since a list as long as the vocabulary takes milliseconds to convert.

    @cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        bias = self.job.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    @cached_property
    def allowed_ids(self) -> NDArray[np.int64]:
        return np.fromiter(self.job.sampling.allowed_token_ids or (), np.int64)

    @cached_property
    def bad_words(self) -> BadWords:
        return index_bad_words(self.job.sampling.bad_words)
