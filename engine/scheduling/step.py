"""What passes between the scheduler and the runner: a `Step` one way, and its `Result` the other."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ...contract.arrays import Array
from ...contract.jobs import Score
from ..sampling.drafts import Continuation
from ..sampling.outcomes import NoToken, Sampled, SamplingError
from .sequence import ImageInput, Sequence

MEMORY_BOUND_ROWS = 4  # a step with fewer rows is no quicker, since it still reads all the weights


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a sequence. Those past its known tokens are drafts."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def draft_ids(self) -> list[int]:
        return self.sequence.draft_ids[: max(0, self.stop - len(self.sequence))]

    @property
    def needs_token(self) -> bool:
        """False if it ends inside a prompt or a replay, or if the job only scores its prompt."""
        return self.stop >= len(self.sequence) and self.sequence.job.max_tokens > 0


@dataclass
class Step:
    sequences: list[Sequence] = field(default_factory=list)  # those with a chunk or an image in this step
    chunks: list[Chunk] = field(default_factory=list)
    images: list[ImageInput] = field(default_factory=list)  # to encode before the chunks run
    # To be zeroed first: a NaN left by their last holder would get through any attention mask.
    fresh_pages: list[int] = field(default_factory=list)
    num_tokens: int = 0

    @property
    def is_indivisible(self) -> bool:
        """Whether it has just one token, or one bidirectional image."""
        return all(
            self.num_tokens == sequence.earliest_stop(start) - start for sequence, start, _ in self.chunks
        )

    @property
    def has_prompts(self) -> bool:
        return any(chunk.sequence.num_uncomputed_tokens > 1 for chunk in self.chunks)


@dataclass
class ChunkResult:
    prompt_scores: list[Score] = field(default_factory=list)
    tokens: list[Sampled] = field(default_factory=list)  # more than one if drafts were right
    error: SamplingError | None = None  # why there are no more
    embedding: bytes = b""

    def add(self, chunk: Chunk, sampled: Continuation) -> None:
        """A chunk that needs no token is sampled too, only to learn that its pages hold no NaN."""
        if chunk.needs_token and not self.error:
            self.tokens, self.error = sampled.tokens, sampled.error
        elif sampled.error is NoToken.NOT_FINITE:
            self.error = sampled.error


@dataclass
class Result:
    step: Step
    chunks: list[ChunkResult] = field(default_factory=list)  # in the order of `step.chunks`
    features: dict[str, Array] = field(default_factory=dict)  # of `step.images`, by key


class StepRunner(Protocol):
    """What the loop and the canary need of whatever runs the model."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def num_sampleable(self) -> int: ...

    def run(self, step: Step) -> Result: ...

    def flops(self, step: Step) -> float:
        """Roughly what the step will cost, for its deadline."""

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Drafts for sequences that have just got a token."""
