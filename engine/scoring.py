"""Logprobs of a prompt's own tokens, for the jobs that ask for them."""

import math
from collections.abc import Callable

from torch import Tensor

from .sampling.outcomes import NoToken
from .sampling.sampler import score
from .scheduling.step import Chunk, ChunkResult

_SCORED_ROWS_AT_ONCE = 128  # logits for a whole prompt would not fit


def score_prompt(chunk: Chunk, end_row: int, logits_of: Callable[[slice], Tensor]) -> ChunkResult:
    """Score the prompt tokens that this chunk predicts. Its rows in the step end before `end_row`."""
    sequence, result = chunk.sequence, ChunkResult()
    if sequence.next_to_score is None:
        return result
    stop = min(chunk.stop + 1, len(sequence.job.prompt_ids))
    for first in range(sequence.next_to_score, stop, _SCORED_ROWS_AT_ONCE):
        token_ids = sequence.token_ids[first : min(stop, first + _SCORED_ROWS_AT_ONCE)]
        row = end_row - chunk.stop + first - 1
        logprobs = logits_of(slice(row, row + len(token_ids))).log_softmax(-1)
        if not math.isfinite(logprobs.amin().item()):
            result.error = NoToken.NOT_FINITE
            break
        num_top = [sequence.job.num_top_logprobs or 0] * len(token_ids)
        result.prompt_scores += score(logprobs, token_ids, num_top)
    return result
