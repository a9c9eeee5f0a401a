"""Runs one step: vLLM's forward pass, then our scoring and sampling, then the rest of vLLM's step."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...contract.model import Vocabulary
from ..sampling.drafts import sample_with_drafts
from ..sampling.penalties import SeenTokens
from ..scheduling.sequence import Sequence
from ..scheduling.step import MEMORY_BOUND_ROWS, Chunk, ChunkResult, Result, Step
from ..scoring import score_prompt
from . import worker
from .executor import LeaderExecutor
from .images import count_patches
from .scheduler import VllmResult, VllmStep

_USUAL_TOWER_LAYERS, _USUAL_TOWER_WIDTH = 32, 1280
_NEVER_SAMPLED = -1e30  # finite, since an infinite logit is taken for a fault


class VllmRunner:
    def __init__(
        self,
        executor: LeaderExecutor,
        vocabulary: Vocabulary,
        inject_faults: Callable[[list[Chunk], tuple[Tensor, ...]], None] | None,
    ) -> None:
        config = executor.model_config
        self.device: torch.device = executor.worker.device
        self.dtype: torch.dtype = config.dtype
        self.num_sampleable = vocabulary.num_sampleable
        self._executor = executor
        self._seen = SeenTokens()
        self._inject_faults = inject_faults
        self._num_logits = vocabulary.num_logits
        # Kernels may pack weights out of sight, so they are counted from the shapes, as for dense models.
        num_layers, width = config.get_total_num_hidden_layers(), config.get_hidden_size()
        self._num_weights: int = 12 * num_layers * width**2 + width * vocabulary.num_logits
        self._flops_a_pair: int = 4 * num_layers * width
        tower = getattr(config.hf_config, "vision_config", None)
        num_layers = getattr(tower, "num_hidden_layers", getattr(tower, "depth", _USUAL_TOWER_LAYERS))
        self._num_tower_weights: int = (
            12 * num_layers * getattr(tower, "hidden_size", _USUAL_TOWER_WIDTH) ** 2
        )

    def run(self, step: Step) -> Result:
        assert isinstance(step, VllmStep)
        self._executor.broadcast(worker.execute, step.plan)
        forward = worker.pending_forward(self._executor.worker)
        # Results go in the order of the chunks, and only now is the batch's order known.
        step.chunks = [step.chunks_by_id[request_id] for request_id in forward.request_ids]
        try:
            results = self._choose_tokens(step.chunks, forward.logits)
        except Exception:
            self._executor.broadcast(worker.discard)
            raise
        width = 1 + max(len(chunk.draft_ids) for chunk in step.chunks)
        # vLLM wants a token in every row, and drops those of the chunks that end inside a prompt.
        rows = [[token.token_id for token in result.tokens] or [0] for result in results]
        token_ids = np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)
        output, drafts = self._executor.broadcast(worker.commit, token_ids)
        for sampled, result in zip(output.sampled_token_ids, results, strict=True):
            if not result.tokens:
                sampled.clear()
        return VllmResult(step, results, output=output, drafts=drafts)

    def flops(self, step: Step) -> float:
        num_tokens = sum(stop - start for _, start, stop in step.chunks)
        num_pairs = sum((stop - start) * stop for _, start, stop in step.chunks)
        flops = 2.0 * self._num_weights * max(num_tokens, MEMORY_BOUND_ROWS) + self._flops_a_pair * num_pairs
        images = step.images_to_encode if isinstance(step, VllmStep) else []
        return flops + 2 * self._num_tower_weights * sum(map(count_patches, images))

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """vLLM makes its own drafts, and schedules them."""
        return {}

    def _choose_tokens(self, chunks: list[Chunk], logits: Tensor) -> list[ChunkResult]:
        logits, drafts = self._widen(logits), [chunk.draft_ids for chunk in chunks]
        if self._inject_faults:
            self._inject_faults(chunks, logits.split([1 + len(each) for each in drafts]))
        ends = accumulate(stop - start for _, start, stop in chunks)
        results = [score_prompt(chunk, end, self._logits_of) for chunk, end in zip(chunks, ends, strict=True)]
        continuations = sample_with_drafts(
            logits, [c.sequence for c in chunks], drafts, self.num_sampleable, self._seen
        )
        for chunk, result, continuation in zip(chunks, results, continuations, strict=True):
            result.add(chunk, continuation)
        return results

    def _logits_of(self, rows: slice) -> Tensor:
        logits = self._executor.broadcast(worker.logits_of, rows)
        assert logits is not None
        return self._widen(logits)

    def _widen(self, logits: Tensor) -> Tensor:
        """To float32, and to the width that the guards have checked token ids against."""
        if padding := self._num_logits - logits.shape[1]:
            return F.pad(logits.float(), (0, padding), value=_NEVER_SAMPLED)
        return logits.float().contiguous()
