"""A job's own changes to its logits: biases, penalties and bans."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...contract.grammar_backends import CompileCache
from ...contract.jobs import Sampling
from ..device.tensors import upload
from ..scheduling.sequence import Sequence

_BYTES_PER_ENTRY = 120  # as Python objects, which the cache keeps alive


class _Arrays(NamedTuple):
    sampling: Sampling  # held so that no other object takes its id
    biased_ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    allowed_ids: NDArray[np.int64]


_ARRAYS: CompileCache[_Arrays] = CompileCache(128 << 20)


def constrain(logits: Tensor, sequence: Sequence) -> None:
    """Change one row of logits in place. Raises GrammarError if the grammar cannot go on."""
    sampling = sequence.job.sampling
    if sampling.logit_bias:
        arrays = _arrays_of(sampling)
        logits.index_add_(0, upload(arrays.biased_ids, logits.device), upload(arrays.biases, logits.device))
    _penalise(logits, sequence)
    if banned := _banned(sequence):
        logits.index_fill_(0, _ids(banned, logits), -math.inf)
    if sampling.allowed_token_ids is not None:
        allowed = upload(_arrays_of(sampling).allowed_ids, logits.device)
        kept = logits[allowed]
        logits.fill_(-math.inf).index_copy_(0, allowed, kept)
    if sequence.matcher:
        logits.masked_fill_(~upload(sequence.matcher.allowed(), logits.device), -math.inf)


def _arrays_of(sampling: Sampling) -> _Arrays:
    """Made once for a request, since a list as long as the vocabulary takes milliseconds to convert."""
    if (arrays := _ARRAYS.get(id(sampling))) is None:
        bias, allowed = sampling.logit_bias, sampling.allowed_token_ids or ()
        arrays = _Arrays(
            sampling,
            np.fromiter(bias, np.int64),
            np.fromiter(bias.values(), np.float32),
            np.fromiter(allowed, np.int64),
        )
        num_entries = 32 + len(bias) + len(allowed) + sum(map(len, sampling.bad_words))
        _ARRAYS.put(id(sampling), arrays, _BYTES_PER_ENTRY * num_entries)
    return arrays


def _penalise(logits: Tensor, sequence: Sequence) -> None:
    sampling = sequence.job.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        known = np.unique(sequence.token_ids)
        # A prompt may hold ids that have no logit.
        seen = upload(known[known < len(logits)], logits.device)
        values = logits[seen]
        logits.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.output_counts:
        counts = _floats(sequence.output_counts.values(), logits)
        penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
        logits.index_add_(0, _ids(sequence.output_counts, logits), penalties, alpha=-1)


def _banned(sequence: Sequence) -> list[int]:
    sampling, num_output = sequence.job.sampling, sequence.num_output_tokens
    banned = list(sequence.job.stop_token_ids) if num_output < sampling.min_tokens else []
    for *lead, last in sampling.bad_words:
        if len(lead) <= num_output and sequence.token_ids[len(sequence) - len(lead) :] == lead:
            banned.append(last)
    return banned


def _ids(token_ids: Iterable[int], like: Tensor) -> Tensor:
    return upload(np.fromiter(token_ids, np.int64), like.device)


def _floats(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.float32), like.device)
