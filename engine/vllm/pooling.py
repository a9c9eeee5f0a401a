"""Runs one step of an embedding model: vLLM's forward pass, then the native engine's pooler."""

from collections.abc import Callable

from torch import Tensor

from ...contract.model import Vocabulary
from ..embedding.pooler import EmbeddingHead, Pooler
from ..scheduling.step import Chunk, Result, Step
from . import worker
from .executor import LeaderExecutor
from .runner import VllmRunner
from .scheduler import VllmResult, VllmStep


class PoolingRunner(VllmRunner):
    def __init__(
        self,
        executor: LeaderExecutor,
        vocabulary: Vocabulary,
        inject_faults: Callable[[list[Chunk], tuple[Tensor, ...]], None] | None,
        head: EmbeddingHead,
    ) -> None:
        super().__init__(executor, vocabulary, inject_faults)
        self._pooler = Pooler(head, self.device)

    def run(self, step: Step) -> Result:
        assert isinstance(step, VllmStep)
        output, hidden = self._executor.broadcast(worker.execute_unpooled, step.plan)
        step.chunks = [step.chunks_by_id[request_id] for request_id in output.req_ids]
        own_rows = hidden[0].split([stop - start for _, start, stop in step.chunks])
        if self._inject_faults:
            self._inject_faults(step.chunks, own_rows)
        return VllmResult(step, self._pooler(step.chunks, own_rows), output=output)
