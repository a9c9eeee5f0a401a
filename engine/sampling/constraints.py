"""The jobs' own changes to their logits: biases, penalties, bans and masks, each for the whole batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .grammar import Bitmask, GrammarError
from .penalties import SeenTokens
from .state import SamplingState
from .upload import replace_rows, select_rows, upload

TokenIds = NDArray[np.int64]


def constrain(logits: Tensor, states: Sequence[SamplingState], seen: SeenTokens) -> dict[int, GrammarError]:
    """Change the logits in place. Returns the rows whose grammar cannot go on."""
    if biased := {row: state.logit_bias for row, state in enumerate(states) if state.job.sampling.logit_bias}:
        places = _places([(row, ids) for row, (ids, _) in biased.items()], logits.device)
        logits[places] += upload(np.concatenate([biases for _, biases in biased.values()]), logits.device)
    seen.penalise(logits, states)
    if banned := _banned(states):
        logits.index_put_(_places(banned, logits.device), logits.new_full((), -math.inf))

    bitmasks, errors = _bitmasks(states, logits.shape[1])
    if bitmasks:
        is_forbidden = _unpacked(~np.array(list(bitmasks.values())), logits)
        rows = list(bitmasks)
        replace_rows(logits, rows, select_rows(logits, rows).masked_fill_(is_forbidden, -math.inf))
    return errors


def _banned(states: Sequence[SamplingState]) -> list[tuple[int, TokenIds]]:
    banned = []
    for row, state in enumerate(states):
        sampling = state.job.sampling
        if sampling.min_tokens and state.num_output_tokens < sampling.min_tokens:
            banned.append((row, np.array(state.job.stop_token_ids, np.int64)))
        if sampling.bad_words:
            endings = state.bad_words.banned_after(state.token_ids, state.num_output_tokens)
            banned += [(row, ids) for ids in endings]
    return banned


def _bitmasks(
    states: Sequence[SamplingState], num_logits: int
) -> tuple[dict[int, Bitmask], dict[int, GrammarError]]:
    """By row, what the grammar and allowed_token_ids both allow, or why the grammar allows nothing."""
    bitmasks, errors = {}, {}
    for row, state in enumerate(states):
        if state.job.sampling.allowed_token_ids is not None:
            bitmasks[row] = state.allowed_bitmask(num_logits)
        if state.matcher:
            try:
                bitmask = state.matcher.bitmask()
                bitmasks[row] = bitmask & bitmasks[row] if row in bitmasks else bitmask
            except GrammarError as error:
                errors[row] = error
    return bitmasks, errors


def _places(parts: list[tuple[int, TokenIds]], device: torch.device) -> tuple[Tensor, ...]:
    """Rows and columns, to index the logits with."""
    rows = np.repeat([row for row, _ in parts], [len(ids) for _, ids in parts])
    return upload(np.stack([rows, np.concatenate([ids for _, ids in parts])]), device).unbind()


def _unpacked(bitmasks: Bitmask, like: Tensor) -> Tensor:
    """A flag for each logit. A GPU unpacks them itself, so that the upload is an eighth of the size."""
    width = like.shape[1]
    if like.is_cpu:
        return torch.from_numpy(np.unpackbits(bitmasks, 1, width, bitorder="little").view(np.bool_))
    return unpack_on_device(upload(bitmasks, like.device), width)


def unpack_on_device(bitmasks: Tensor, width: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=bitmasks.device)
    return (bitmasks[..., None] >> places).bitwise_and_(1).view(torch.bool).flatten(1)[:, :width]
