"""Runs one step on the device: encode images, compute the chunks, score prompts, sample.

It reads the step's sequences and leaves them as they are. `Scheduler.update` applies the result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from .batch import pack
from .device.tensors import to_array
from .models.model import LanguageModel
from .models.vision import VisionTower
from .sampling.drafts import sample_with_drafts
from .sampling.penalties import SeenTokens
from .sampling.upload import select_rows
from .scheduling.sequence import Sequence
from .scheduling.step import MEMORY_BOUND_ROWS, Chunk, Result, Step
from .scoring import score_prompt
from .speculation import Proposer


@dataclass(frozen=True)
class Runner:
    model: LanguageModel
    num_sampleable: int
    tower: VisionTower | None = None
    cross_slots_per_image: int = 0
    proposer: Proposer = field(default_factory=Proposer)
    inject_faults: Callable[[list[Chunk], tuple[Tensor, ...]], None] | None = None
    seen: SeenTokens = field(default_factory=SeenTokens)
    # By key, the features of images that an earlier step encoded and the decoder has yet to read to the end.
    _features: dict[str, Tensor] = field(default_factory=dict, init=False)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def run(self, step: Step) -> Result:
        result = Result(step)
        features = self._features.copy()
        self._features.clear()  # so that a step that runs out of memory frees them
        if step.images:
            assert self.tower is not None
            encoded = self.tower.encode([image.unit for image in step.images])
            features |= {image.key: each for image, each in zip(step.images, encoded, strict=True)}
        if step.chunks:
            self._compute(result, features)
        # The journal's copies come last, so that the decoder does not wait for them.
        result.features = {image.key: to_array(features[image.key]) for image in step.images}
        if features:
            self._features.update({key: features[key] for key in features.keys() & _unread_images(step)})
        return result

    def flops(self, step: Step) -> float:
        shape = self.model.shape
        num_pairs = sum((stop - start) * stop for _, start, stop in step.chunks)
        num_scored = sum(stop - start for sequence, start, stop in step.chunks if sequence.next_to_score)
        flops = 2.0 * shape.num_weights * max(step.num_tokens, MEMORY_BOUND_ROWS)
        flops += 4 * num_pairs * shape.num_layers * shape.num_heads * shape.head_dim
        flops += 2 * shape.hidden_size * self.model.num_logits * max(num_scored, MEMORY_BOUND_ROWS)
        return flops + sum(self.tower.flops(image.unit) for image in step.images if self.tower)

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        return self.proposer.propose(sequences)

    def _compute(self, result: Result, features: dict[str, Tensor]) -> None:
        step = result.step
        hidden = self.model.run(*pack(self.model, step, features, self.cross_slots_per_image))
        self.proposer.follow(step)
        if self.inject_faults:
            self.inject_faults(step.chunks, hidden.split([stop - start for _, start, stop in step.chunks]))

        ends = list(accumulate(stop - start for _, start, stop in step.chunks))  # of each chunk's rows
        for chunk, end in zip(step.chunks, ends, strict=True):
            result.chunks.append(score_prompt(chunk, end, lambda rows: self.model.logits(hidden[rows])))
        self._sample(result, hidden, ends)

    def _sample(self, result: Result, hidden: Tensor, ends: list[int]) -> None:
        chunks, chunk_results, drafts = [], [], []
        rows: list[int] = []
        for chunk, chunk_result, end in zip(result.step.chunks, result.chunks, ends, strict=True):
            if not chunk_result.error:
                chunks.append(chunk)
                chunk_results.append(chunk_result)
                drafts.append(chunk.draft_ids)
                rows += range(end - 1 - len(drafts[-1]), end)
        if not rows:
            return
        logits = self.model.logits(select_rows(hidden, rows))
        continuations = sample_with_drafts(
            logits, [c.sequence for c in chunks], drafts, self.num_sampleable, self.seen
        )
        for chunk, chunk_result, continuation in zip(chunks, chunk_results, continuations, strict=True):
            chunk_result.add(chunk, continuation)


def _unread_images(step: Step) -> set[str]:
    stops = {chunk.sequence: chunk.stop for chunk in step.chunks}
    return {
        span.key
        for sequence in step.sequences
        for span in sequence.job.image_spans
        if span.stop > stops.get(sequence, sequence.num_computed_tokens)
    }
