"""Verifies draft tokens: sampling goes on to the next position for as long as it picks the draft."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .grammar import GrammarError
from .outcomes import Sampled, SamplingError
from .penalties import SeenTokens
from .sampler import sample
from .state import SamplingState
from .upload import select_rows


@dataclass
class Continuation:
    """A choice's new tokens, and what stopped them if it was an error."""

    tokens: list[Sampled] = field(default_factory=list)
    error: SamplingError | None = None


def sample_with_drafts(
    logits: Tensor,
    states: list[SamplingState],
    drafts: list[list[int]],
    num_sampleable: int,
    seen: SeenTokens | None = None,
) -> list[Continuation]:
    """`logits` has a row for each state's next token, followed by one for each of its drafts.

    The states' tokens do not change. A matcher does move past the drafts that were right, since the next
    mask depends on them, so a caller that drops the result must rewind it.
    """
    if not any(drafts):
        outcomes = sample(logits, states, num_sampleable, seen)
        return [
            Continuation([each]) if isinstance(each, Sampled) else Continuation([], each) for each in outcomes
        ]
    continuations = [Continuation() for _ in states]
    first_rows = np.cumsum([0, *(1 + len(each) for each in drafts)]).tolist()
    active = dict(enumerate(states))
    depth = 0
    while active:
        rows = select_rows(logits, [first_rows[index] + depth for index in active])
        outcomes = sample(rows, list(active.values()), num_sampleable, seen)
        confirmed = {}
        for (index, state), outcome in zip(active.items(), outcomes, strict=True):
            continuation = continuations[index]
            if not isinstance(outcome, Sampled):
                continuation.error = outcome
                continue
            continuation.tokens.append(outcome)
            if drafts[index][depth : depth + 1] == [outcome.token_id]:
                confirmed_state = state if depth else state.fork()
                try:
                    if _goes_on_after(confirmed_state, outcome.token_id):
                        confirmed[index] = confirmed_state
                except GrammarError as error:
                    continuation.error = error
        active, depth = confirmed, depth + 1
    return continuations


def _goes_on_after(state: SamplingState, token_id: int) -> bool:
    """Add a token to the state, and say whether another can be sampled at once."""
    state.add_token(token_id)
    if token_id in state.job.stop_token_ids:
        return False
    if state.matcher:
        state.matcher.accept(token_id)
        if state.matcher.is_behind or state.matcher.is_finished:
            return False
    return len(state) < state.job.max_length
