"""A job's own changes to its logits: biases, penalties and bans."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .state import SamplingState
from .upload import upload


def constrain(logits: Tensor, state: SamplingState) -> None:
    """Change one row of logits in place. Raises GrammarError if the grammar cannot go on."""
    sampling = state.job.sampling
    if sampling.logit_bias:
        ids, biases = state.logit_bias
        logits.index_add_(0, upload(ids, logits.device), upload(biases, logits.device))
    _penalise(logits, state)
    if banned := _banned(state):
        logits.index_fill_(0, upload(np.concatenate(banned), logits.device), -math.inf)
    if sampling.allowed_token_ids is not None:
        allowed = upload(state.allowed_ids, logits.device)
        kept = logits[allowed]
        logits.fill_(-math.inf).index_copy_(0, allowed, kept)
    if state.matcher:
        logits.masked_fill_(~upload(state.matcher.allowed(), logits.device), -math.inf)


def _penalise(logits: Tensor, state: SamplingState) -> None:
    sampling = state.job.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        known = np.unique(state.token_ids)
        # A prompt may hold ids that have no logit.
        seen = upload(known[known < len(logits)], logits.device)
        values = logits[seen]
        logits.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))
    if (sampling.frequency_penalty or sampling.presence_penalty) and state.output_counts:
        counts = _floats(state.output_counts.values(), logits)
        penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
        logits.index_add_(0, _ids(state.output_counts, logits), penalties, alpha=-1)


def _banned(state: SamplingState) -> list[NDArray[np.int64]]:
    job, banned = state.job, []
    if state.num_output_tokens < job.sampling.min_tokens:
        banned.append(np.array(job.stop_token_ids, np.int64))
    if job.sampling.bad_words:
        banned += state.bad_words.banned_after(state.token_ids, state.num_output_tokens)
    return banned


def _ids(token_ids: Iterable[int], like: Tensor) -> Tensor:
    return upload(np.fromiter(token_ids, np.int64), like.device)


def _floats(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.float32), like.device)
