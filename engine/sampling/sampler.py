"""Logits in, tokens out, with one wait for the device.

Sampling is Gumbel-max: each weight is divided by an exponential draw, and the largest wins. It is done twice,
among blocks of the vocabulary and then inside the winning block. The distribution is exactly the same, and
a token costs a few hundred draws instead of one for each entry of the vocabulary.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...contract.jobs import Sampling, Score
from .constraints import constrain
from .grammar import GrammarError
from .noise import exponentials
from .outcomes import NoToken, Outcome, Sampled
from .state import SamplingState
from .upload import upload

_BLOCK = 128
_FIRST_NUCLEUS_GUESS = 256


def sample(logits: Tensor, states: Sequence[SamplingState], num_sampleable: int) -> list[Outcome]:
    """Each choice's next token, from its row of float32 `logits`, which are overwritten."""
    is_finite = logits.sum(-1).isfinite()
    scored = [row for row, state in enumerate(states) if state.job.num_top_logprobs is not None]
    if scored:
        scored_rows = upload(np.array(scored), logits.device)
        logprobs = logits[scored_rows].log_softmax(-1)

    errors: dict[int, GrammarError] = {}
    logits[:, num_sampleable:] = -math.inf
    for row, state in enumerate(states):
        try:
            constrain(logits[row], state)
        except GrammarError as error:
            errors[row] = error

    token_ids, peaks = choose(logits, states)
    tokens, finite, possible = torch.stack([token_ids, is_finite, peaks.isfinite()]).tolist()
    scores: dict[int, Score] = {}
    if scored:
        counts = [states[row].job.num_top_logprobs or 0 for row in scored]
        scores = dict(zip(scored, score(logprobs, [tokens[row] for row in scored], counts), strict=True))

    def outcome(row: int) -> Outcome:
        if not finite[row]:
            return NoToken.NOT_FINITE
        if row in errors:
            return errors[row]
        return Sampled(tokens[row], scores.get(row)) if possible[row] else NoToken.NONE_ALLOWED

    return [outcome(row) for row in range(len(states))]


def score(logprobs: Tensor, token_ids: list[int], num_top: list[int]) -> list[Score]:
    width = logprobs.shape[1]
    columns = upload(np.minimum(token_ids, width - 1), logprobs.device)
    own = logprobs.gather(1, columns[:, None])[:, 0].tolist()
    top = logprobs.topk(min(max(num_top), width))
    # Each row is cut to its own count first, so that one caller's long lists cost the others nothing.
    rows = zip(
        token_ids, own, num_top, top.indices.cpu().numpy(), top.values.float().cpu().numpy(), strict=True
    )
    return [
        Score(
            logprob if token_id < width else None,
            list(zip(ids[:count].tolist(), values[:count].tolist(), strict=True)),
        )
        for token_id, logprob, count, ids, values in rows
    ]


def choose(logits: Tensor, states: Sequence[SamplingState], ahead: int = 0) -> tuple[Tensor, Tensor]:
    """The ids chosen for `ahead` positions past each choice's next one, and each row's largest logit."""
    if padding := -logits.shape[1] % _BLOCK:
        logits = F.pad(logits, (0, padding), value=-math.inf)
    blocks = logits.view(len(logits), -1, _BLOCK)
    peaks, best_block = blocks.amax(-1).max(-1)
    greedy = best_block * _BLOCK + _rows_of(blocks, best_block).argmax(-1)
    samplings = [state.job.sampling for state in states]
    if all(sampling.temperature == 0 for sampling in samplings):
        return greedy, peaks

    temperatures = _column([sampling.temperature for sampling in samplings], logits)
    weights = logits.sub_(peaks[:, None]).div_(temperatures.where(temperatures > 0, 1)).exp_()
    _truncate(weights, samplings)
    keys = ((state.job.seed, state.job.choice_index, len(state) + ahead) for state in states)
    draws = upload(exponentials(keys, _BLOCK + blocks.shape[1]), logits.device)
    block = (blocks.sum(-1) / draws[:, _BLOCK:]).argmax(-1)
    drawn = block * _BLOCK + (_rows_of(blocks, block) / draws[:, :_BLOCK]).argmax(-1)
    return torch.where(temperatures[:, 0] > 0, drawn, greedy), peaks


def _truncate(weights: Tensor, samplings: list[Sampling]) -> None:
    """Zero what min_p, top_k and top_p exclude, in that order. Each row's largest weight is 1."""
    if any(sampling.min_p for sampling in samplings):
        weights.masked_fill_(weights < _column([sampling.min_p for sampling in samplings], weights), 0)
    rows = [row for row, s in enumerate(samplings) if s.temperature and (s.top_k or s.top_p < 1)]
    if not rows:
        return
    index = upload(np.array(rows), weights.device)
    floors = weights.new_zeros(len(weights), 1)
    floors[index] = _floors(weights[index], [samplings[row] for row in rows])
    weights.masked_fill_(weights < floors, 0)


def _floors(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    """The least weight that top_k and top_p keep in each row: [rows, 1]."""
    width = weights.shape[1]
    top_k = _column([min(sampling.top_k or width, width) for sampling in samplings], weights)
    top_p = _column([sampling.top_p for sampling in samplings], weights)
    # A CPU sorts slowly, so it tries the few largest weights first. On a GPU, each try would mean a wait.
    count = max(_FIRST_NUCLEUS_GUESS, *(s.top_k for s in samplings)) if weights.is_cpu else width
    while True:
        count = min(count, width)
        largest = weights.topk(count).values
        is_in_top_k = torch.arange(count, device=weights.device) < top_k
        running = (largest * is_in_top_k).cumsum(-1)
        mass = top_p * torch.where(top_k <= count, running[:, -1:], weights.sum(-1, keepdim=True))
        if count == width or not (running[:, -1:] < mass).any():
            last = torch.minimum((running < mass).sum(-1, keepdim=True), top_k.long() - 1)
            return largest.gather(1, last.clamp_(max=count - 1))
        count *= 16


def _rows_of(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]


def _column(values: list[float] | list[int], like: Tensor) -> Tensor:
    return upload(np.array(values, dtype=np.float32)[:, None], like.device)
