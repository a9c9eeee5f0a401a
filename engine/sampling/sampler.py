"""Logits in, tokens out, with one wait for the device and a number of operations that the rows do not change.

Sampling is Gumbel-max: each weight is divided by an exponential draw, and the largest wins. It is done twice,
among blocks of the vocabulary and then inside the winning block. The distribution is exactly the same, and
a token costs a few hundred draws instead of one for each entry of the vocabulary.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...contract.jobs import Score
from .constraints import constrain
from .noise import exponentials
from .outcomes import NoToken, Outcome, Sampled
from .penalties import SeenTokens
from .state import SamplingState
from .truncation import truncate
from .upload import download, select_rows, upload

_BLOCK = 128


def sample(
    logits: Tensor, states: Sequence[SamplingState], num_sampleable: int, seen: SeenTokens | None = None
) -> list[Outcome]:
    """Each choice's next token, from its row of float32 `logits`, which are overwritten.

    Give every step the same `seen`. Without it, penalties read each choice's whole text again.
    """
    sums = logits.sum(-1)  # finite only if the whole row is
    num_top = {row: n for row, state in enumerate(states) if (n := state.job.num_top_logprobs) is not None}
    if scored := list(num_top):
        logprobs = select_rows(logits, scored).log_softmax(-1)

    if num_sampleable < logits.shape[1]:
        logits[:, num_sampleable:].fill_(-math.inf)
    errors = constrain(logits, states, seen or SeenTokens())
    token_ids, peaks = choose(logits, states)

    results = [token_ids, sums, peaks]
    if scored:
        results += _look_up(logprobs, select_rows(token_ids, scored), max(num_top.values()))
    on_host = download(*results)
    tokens, (finite, possible) = on_host[0].tolist(), np.isfinite(on_host[1:3]).tolist()
    scores = dict(zip(scored, _scores(list(num_top.values()), *on_host[3:]), strict=True)) if scored else {}

    def outcome(row: int) -> Outcome:
        if not finite[row]:
            return NoToken.NOT_FINITE
        if row in errors:
            return errors[row]
        return Sampled(tokens[row], scores.get(row)) if possible[row] else NoToken.NONE_ALLOWED

    return [outcome(row) for row in range(len(states))]


def score(logprobs: Tensor, token_ids: list[int], num_top: list[int]) -> list[Score]:
    """The scores of tokens that are already known, as a prompt's are."""
    looked_up = _look_up(logprobs, upload(np.array(token_ids), logprobs.device), max(num_top))
    return [
        each if token_id < logprobs.shape[1] else Score(None, each.top)
        for token_id, each in zip(token_ids, _scores(num_top, *download(*looked_up)), strict=True)
    ]


def choose(logits: Tensor, states: Sequence[SamplingState], ahead: int = 0) -> tuple[Tensor, Tensor]:
    """The ids chosen for `ahead` positions past each choice's next one, and each row's largest logit."""
    if padding := -logits.shape[1] % _BLOCK:
        logits = F.pad(logits, (0, padding), value=-math.inf)
    blocks = logits.view(len(logits), -1, _BLOCK)
    peaks, best_block = blocks.amax(-1).max(-1)
    samplings = [state.job.sampling for state in states]
    on_host = np.array([sampling.temperature for sampling in samplings], np.float32)
    greedy = None if on_host.all() else _rows_of(blocks, best_block).argmax(-1).add_(best_block, alpha=_BLOCK)
    if greedy is not None and not on_host.any():
        return greedy, peaks

    temperatures = upload(np.where(on_host > 0, on_host, 1)[:, None], logits.device)
    logits.sub_(peaks[:, None]).div_(temperatures).exp_()
    truncate(blocks, samplings)
    keys = ((state.job.seed, state.job.choice_index, len(state.token_ids) + ahead) for state in states)
    draws = exponentials(keys, _BLOCK + blocks.shape[1], logits.device)
    block = (blocks.sum(-1) / draws[:, _BLOCK:]).argmax(-1)
    drawn = (_rows_of(blocks, block) / draws[:, :_BLOCK]).argmax(-1).add_(block, alpha=_BLOCK)
    return drawn if greedy is None else drawn.where(upload(on_host > 0, logits.device), greedy), peaks


def _rows_of(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks.gather(1, block.view(-1, 1, 1).expand(-1, 1, _BLOCK)).squeeze(1)


def _look_up(logprobs: Tensor, token_ids: Tensor, num_top: int) -> list[Tensor]:
    """Each token's own logprob, and the ids and logprobs of its row's likeliest tokens."""
    width = logprobs.shape[1]
    top = logprobs.topk(min(num_top, width))
    own = logprobs.gather(1, token_ids.clamp(max=width - 1)[:, None])[:, 0]
    return [own.float(), top.indices, top.values.float()]


def _scores(num_top: list[int], own: NDArray[Any], ids: NDArray[Any], values: NDArray[Any]) -> list[Score]:
    # Each row is cut to its own count first, so that one caller's long lists cost the others nothing.
    return [
        Score(logprob, list(zip(ids[row, :count].tolist(), values[row, :count].tolist(), strict=True)))
        for row, (logprob, count) in enumerate(zip(own.tolist(), num_top, strict=True))
    ]
