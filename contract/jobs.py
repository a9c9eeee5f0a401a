"""The job: everything an engine needs to produce one choice, from its start or from any later token."""

from typing import Literal

import msgspec

from .images import ImageSpan
from .structure import Grammar

FinishReason = Literal["stop", "length"]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0


class Job(msgspec.Struct, kw_only=True):
    """Only the guards make these. A first run, a preempted run and a replay differ only in `output_ids`."""

    prompt_ids: list[int]
    seed: int
    max_tokens: int
    choice_index: int = 0
    sampling: Sampling = Sampling()
    stop_token_ids: tuple[int, ...] = ()  # the model's own end tokens too, unless they are to be ignored
    image_spans: tuple[ImageSpan, ...] = ()
    grammar: Grammar | None = None
    num_top_logprobs: int | None = None  # None asks for no logprobs at all
    cache_salt: str = ""
    adapter: str = ""  # the name of a LoRA adapter; empty for the base model
    output_ids: list[int] = []
    next_to_score: int | None = None  # the first prompt position that still needs its logprob
    embedding_size: int | None = None  # asks for the prompt's vector of so many numbers, and for no token

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_tokens


class Score(msgspec.Struct, frozen=True, array_like=True):
    """A token's logprob under the model, before sampling parameters apply, and the top logprobs."""

    logprob: float | None  # None where the token has no logit
    top: list[tuple[int, float]]


class Output(msgspec.Struct, array_like=True):
    """What one step did for one job."""

    job_id: int
    num_computed_tokens: int
    num_cached_tokens: int = 0
    token_ids: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []
    finish_reason: FinishReason | None = None
    start: int = 0  # the first position that the step computed
    embedding: bytes = b""  # little-endian float32, with the job's finish
