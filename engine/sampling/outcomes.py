"""What sampling one position can give."""

from enum import Enum, auto
from typing import NamedTuple

from ...contract.jobs import Score
from .grammar import GrammarError


class Sampled(NamedTuple):
    token_id: int
    score: Score | None


class NoToken(Enum):
    NOT_FINITE = auto()  # the logits hold NaN or infinity
    NONE_ALLOWED = auto()  # the job's constraints forbid every token


SamplingError = NoToken | GrammarError
Outcome = Sampled | SamplingError
