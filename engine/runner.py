"""Runs one step on the device: encode images, compute the chunks, score prompts, sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..contract.messages import Tally
from .batch import pack
from .device.tensors import upload
from .models.model import LanguageModel
from .models.vision import VisionTower
from .sampling.grammar import GrammarError
from .sampling.sampler import NoToken, Sampled, sample, score
from .scheduling.scheduler import Chunk, Step
from .scheduling.sequence import Sequence
from .speculation import Proposer

_SCORED_ROWS_AT_ONCE = 128  # logits for a whole prompt would not fit
_MEMORY_BOUND_ROWS = 4  # a product of fewer rows is no quicker: it still reads all its weights

Trouble = NoToken | GrammarError


@dataclass
class Runner:
    model: LanguageModel
    num_sampleable: int
    tower: VisionTower | None = None
    cross_slots_per_image: int = 0
    proposer: Proposer = field(default_factory=Proposer)
    # The one place where injected faults reach ordinary code.
    hook: Callable[[list[Chunk], Tensor], None] | None = None

    def run(self, step: Step, fresh_pages: list[int], tally: Tally) -> dict[Sequence, Trouble]:
        """Append each sequence's new tokens to it. Return those that could get none."""
        for picture in step.pictures:
            assert self.tower is not None
            picture.features = self.tower.encode(picture.unit)
        if not step.chunks:
            return {}
        layout, inputs, image_states = pack(self.model, step.chunks, fresh_pages, self.cross_slots_per_image)
        hidden = self.model.run(layout, inputs, image_states)
        self.proposer.follow(step.chunks, fresh_pages)
        fresh_pages.clear()
        if self.hook:
            self.hook(step.chunks, hidden)

        troubles: dict[Sequence, Trouble] = {}
        last_rows = np.cumsum([stop - start for _, start, stop in step.chunks]) - 1
        for chunk, last_row in zip(step.chunks, last_rows, strict=True):
            chunk.sequence.has_cross_states = True
            if not self._score_prompt(chunk, hidden, last_row + 1 - chunk.stop):
                troubles[chunk.sequence] = NoToken.NOT_FINITE
        self._sample(step.chunks, hidden, last_rows.tolist(), troubles, tally)
        return troubles

    def flops(self, step: Step) -> float:
        """Roughly what the step will cost, for its deadline."""
        shape = self.model.shape
        num_pairs = sum((stop - start) * stop for _, start, stop in step.chunks)
        num_scored = sum(stop - start for sequence, start, stop in step.chunks if sequence.next_to_score)
        flops = 2.0 * shape.num_weights * max(step.num_tokens, _MEMORY_BOUND_ROWS)
        flops += 4 * num_pairs * shape.num_layers * shape.num_heads * shape.head_dim
        flops += 2 * shape.hidden_size * self.model.num_logits * max(num_scored, _MEMORY_BOUND_ROWS)
        return flops + sum(self.tower.flops(picture.unit) for picture in step.pictures if self.tower)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, row_of_position_0: int) -> bool:
        """Score the prompt tokens that this chunk predicts. False if a score is not finite."""
        sequence = chunk.sequence
        prompt_ids = sequence.job.prompt_ids
        while (first := sequence.next_to_score) is not None and first <= chunk.stop:
            token_ids = prompt_ids[first : min(chunk.stop + 1, first + _SCORED_ROWS_AT_ONCE)]
            rows = hidden.narrow(0, row_of_position_0 + first - 1, len(token_ids))
            logprobs = self.model.logits(rows).log_softmax(-1)
            if not math.isfinite(logprobs.amin().item()):
                return False
            num_top = [sequence.job.num_top_logprobs or 0] * len(token_ids)
            sequence.add_prompt_scores(score(logprobs, token_ids, num_top))
        return True

    def _sample(
        self,
        chunks: list[Chunk],
        hidden: Tensor,
        last_rows: list[int],
        troubles: dict[Sequence, Trouble],
        tally: Tally,
    ) -> None:
        """Sample each sequence's next token, and go on through its drafts for as long as they were right.

        A chunk that ends inside a prompt is sampled too, only to learn that its pages hold no NaN.
        """
        rows: list[int] = []
        pending: list[tuple[Chunk, int, list[int]]] = []  # with its next row of logits and its drafts
        for chunk, last_row in zip(chunks, last_rows, strict=True):
            drafts = chunk.sequence.draft_ids[: max(0, chunk.stop - len(chunk.sequence))]
            chunk.sequence.draft_ids = []
            if chunk.sequence not in troubles:
                pending.append((chunk, len(rows), drafts))
                rows += range(last_row - len(drafts), last_row + 1)
                tally.draft_tokens += len(drafts)
        if not rows:
            return
        logits = self.model.logits(self._select(hidden, rows))

        while pending:
            sequences = [chunk.sequence for chunk, _, _ in pending]
            outcomes = sample(
                self._select(logits, [row for _, row, _ in pending]), sequences, self.num_sampleable
            )
            confirmed = []
            for (chunk, row, drafts), outcome in zip(pending, outcomes, strict=True):
                if trouble := _accept(chunk, outcome):
                    troubles[chunk.sequence] = trouble
                elif (
                    drafts
                    and drafts[0] == chunk.sequence.token_ids[-1]
                    and not chunk.sequence.finish_reason
                    and not chunk.sequence.waits_for_grammar
                ):
                    confirmed.append((chunk, row + 1, drafts[1:]))
            tally.accepted_tokens += len(confirmed)
            pending = confirmed

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == len(tensor):
            return tensor
        return tensor.index_select(0, upload(np.array(rows), tensor.device))


def _accept(chunk: Chunk, outcome: Sampled | Trouble) -> Trouble | None:
    sequence = chunk.sequence
    if outcome is NoToken.NOT_FINITE:
        return outcome
    if chunk.stop < len(sequence):
        return None
    if sequence.job.max_tokens == 0:
        sequence.finish_reason = "length"
        return None
    if not isinstance(outcome, Sampled):
        return outcome
    try:
        sequence.append(*outcome)
    except GrammarError as error:
        return error
    return None
