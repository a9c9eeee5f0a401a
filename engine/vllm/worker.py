"""What the leader has every rank do. Each function takes that rank's vLLM worker."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput, SamplerOutput

from ..sampling.upload import upload

Worker = Any  # vLLM's wrapper around its worker


class Forward(NamedTuple):
    """A forward pass whose tokens have not been chosen yet."""

    request_ids: list[str]  # in the order of the batch, which is not the scheduler's
    logits: Tensor  # for each request a row, and one more for each of its drafts


def execute(worker: Worker, plan: SchedulerOutput) -> ModelRunnerOutput | None:
    """None if the step now waits for its tokens."""
    return worker.execute_model(plan)


def execute_unpooled(worker: Worker, plan: SchedulerOutput) -> tuple[ModelRunnerOutput, list[Tensor]]:
    """For an embedding model: the step's hidden states, if this stage has them. vLLM pools nothing."""
    batch, captured = worker.model_runner.input_batch, []

    def capture(hidden: Tensor, num_tokens: int, *_: object) -> ModelRunnerOutput:
        captured.append(hidden[:num_tokens])
        return ModelRunnerOutput(req_ids=list(batch.req_ids), req_id_to_index=dict(batch.req_id_to_index))

    worker.model_runner._pool = capture
    return worker.execute_model(plan), captured


def pending_forward(worker: Worker) -> Forward:
    runner = worker.model_runner
    return Forward(list(runner.input_batch.req_ids), runner.execute_model_state.logits)


def logits_of(worker: Worker, rows: slice) -> Tensor | None:
    """For some of one request's rows in the pending step. Earlier pipeline stages have none."""
    runner = worker.model_runner
    if (state := runner.execute_model_state) is None:
        return None
    if runner.lora_config:
        # An adapter may change the output layer, for which vLLM has noted only the rows that it samples.
        counts = np.zeros(runner.input_batch.num_reqs, np.int32)
        first_rows = runner.query_start_loc.np[: len(counts)]
        counts[np.searchsorted(first_rows, rows.start, "right") - 1] = rows.stop - rows.start
        runner.set_active_loras(runner.input_batch, counts, counts)
    logits: Tensor = runner.model.compute_logits(state.hidden_states[rows])
    return logits


def commit(worker: Worker, token_ids: NDArray[np.int32]) -> tuple[ModelRunnerOutput, DraftTokenIds | None]:
    """Finish the pending step with these tokens, in place of vLLM's sampler. -1 pads each request's row."""
    runner = worker.model_runner
    runner._sample = lambda *_: SamplerOutput(upload(token_ids, runner.device), None)
    output = worker.sample_tokens(None)
    return output, worker.take_draft_token_ids() if runner.speculative_config else None


def discard(worker: Worker) -> None:
    """Drop the pending step. Its requests must be aborted."""
    worker.model_runner.execute_model_state = None


def zero_blocks(worker: Worker, block_ids: list[int]) -> None:
    runner = worker.model_runner
    if runner.device.type != "cpu" and not hasattr(runner, "_kv_block_zeroer"):
        runner._init_kv_zero_meta()
    runner._zero_block_ids(block_ids)
