"""Our queue in front of vLLM's scheduler, which manages the KV cache and decides each step's tokens.

A running sequence is a vLLM request whose prompt is all its tokens so far. To preempt or recompute it is to
abort that request and make another.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from ...contract.messages import Load
from ..sampling.outcomes import SamplingError
from ..scheduling.base import BaseScheduler, Budget
from ..scheduling.sequence import Sequence
from ..scheduling.step import Chunk, ChunkResult, Result, Step
from . import worker

# An aborted request stays known to the workers for one more step, so no id is used twice.
_REQUEST_IDS = map(str, itertools.count())


@dataclass
class VllmStep(Step):
    plan: SchedulerOutput = None
    chunks_by_id: dict[str, Chunk] = field(default_factory=dict)
    images_to_encode: list[MultiModalFeatureSpec] = field(default_factory=list)


@dataclass
class VllmResult(Result):
    output: ModelRunnerOutput = None
    drafts: DraftTokenIds | None = None


class HoldingScheduler(Scheduler):  # type: ignore[misc]
    """vLLM's scheduler, which can leave requests out of a step without taking their blocks."""

    _held: frozenset[Request] = frozenset()

    def schedule_without(self, held: frozenset[Request]) -> SchedulerOutput:
        self._held = held
        for request in held:
            request.next_decode_eligible_step = self.current_step + 2
        return self.schedule()

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if self._held and (request in self._held or not self._has_room_for_adapter(request)):
            return False
        return bool(super()._handle_blocked_waiting_request(request))

    def _has_room_for_adapter(self, request: Request) -> bool:
        """vLLM counts only this step's adapters against --max-loras, but the held requests will be back."""
        if not request.lora_request:
            return True
        adapters = {each.lora_request.lora_int_id for each in (*self.running, request) if each.lora_request}
        return bool(len(adapters) <= self.lora_config.max_loras)


class VllmScheduler(BaseScheduler):
    def __init__(
        self,
        core: EngineCore,
        adapters: dict[str, LoRARequest],
        features_of: Callable[[Sequence], list[MultiModalFeatureSpec]],
        needs_every_token: bool = False,
    ) -> None:
        """With `needs_every_token`, as for mean pooling, no prefix comes from the cache."""
        config = core.vllm_config.scheduler_config
        super().__init__(Budget(config.max_num_batched_tokens, config.max_num_seqs), config.max_num_seqs)
        self._core = core
        self._scheduler: Any = core.scheduler
        self._adapters = adapters
        self._needs_every_token = needs_every_token
        self._features_of = features_of
        self._max_model_len: int = core.vllm_config.model_config.max_model_len
        self._requests: dict[Sequence, Request] = {}
        self._sequences: dict[str, Sequence] = {}  # by request id
        self._suspect_blocks: set[int] = set()
        self._num_steps = 0

    @property
    def load(self) -> Load:
        num_running = len(self._scheduler.running)
        num_waiting = len(self._waiting) + len(self._running) - num_running
        return Load(num_running, num_waiting, self._scheduler.get_kv_cache_usage())

    def stand_in(self) -> "VllmScheduler":
        """An empty scheduler for the canary. Our sequences give up their blocks until our next step."""
        for sequence in reversed(self._running.copy()):
            self._requeue(sequence)
        self._zero_suspect_blocks()
        return VllmScheduler(self._core, self._adapters, self._features_of, self._needs_every_token)

    def schedule(self) -> Step:
        self._num_steps += 1
        self._zero_suspect_blocks()
        self._share_slots()
        while self._waiting and len(self._running) < self._max_num_seqs:
            self._admit(self._waiting.popleft())
        # A step in which vLLM only preempts is empty, and the next one then has room.
        for _ in range(2):
            if not self._scheduler.has_requests():
                break
            plan = self._scheduler.schedule_without(self._choose_held())
            for request_id in plan.preempted_req_ids & self._sequences.keys():
                self._sequences[request_id].num_computed_tokens = 0
                self.tally.preemptions += 1
            if plan.total_num_scheduled_tokens:
                return self._step_of(plan)
            # The workers still have to hear which requests have ended.
            self._core.model_executor.broadcast(worker.execute, plan)
        return VllmStep()

    def update(self, result: Result) -> dict[Sequence, SamplingError]:
        assert isinstance(result, VllmResult)
        assert isinstance(result.step, VllmStep)
        self._scheduler.update_from_output(result.step.plan, result.output)
        if result.drafts:
            self._scheduler.update_draft_token_ids(result.drafts)
        return super().update(result)

    def abandon(self, step: Step) -> None:
        """The forward pass has run, so the blocks are good. But vLLM cannot go on without the tokens."""
        super().abandon(step)
        for sequence in reversed(step.sequences):
            self._requeue(sequence)

    def _admit(self, sequence: Sequence) -> None:
        job, token_ids = sequence.job, sequence.token_ids
        skips_cache = (
            self._needs_every_token or sequence.next_to_score is not None or not sequence.may_reuse_pages
        )
        sampling = pooling = None
        if job.embedding_size:
            pooling = PoolingParams(task="embed", skip_reading_prefix_cache=skips_cache)
        else:
            sampling = SamplingParams(
                temperature=0, max_tokens=self._max_model_len, skip_reading_prefix_cache=skips_cache
            )
            # vLLM keeps the last position for a reply. Only a prompt that is just scored can fill it.
            token_ids = token_ids[: self._max_model_len - 1]
        request = Request(
            next(_REQUEST_IDS),
            token_ids,
            sampling,
            pooling,
            mm_features=self._features_of(sequence),
            lora_request=self._adapters[job.adapter] if job.adapter else None,
            cache_salt=job.cache_salt or None,
            block_hasher=self._core.request_block_hasher,
        )
        self._scheduler.add_request(request)
        self._requests[sequence], self._sequences[request.request_id] = request, sequence
        self._running.append(sequence)
        sequence.is_running = True

    def _choose_held(self) -> frozenset[Request]:
        held = [sequence for sequence in self._running if sequence.waits_for_grammar]
        if self._is_short_of_memory:
            # They take turns, so that one which never fits is tried alone.
            ready = sorted((s for s in self._running if not s.waits_for_grammar), key=lambda s: s.last_step)
            held += ready[self.budget.num_sequences :]
            for sequence in ready[: self.budget.num_sequences]:
                sequence.last_step = self._num_steps
        return frozenset(
            self._requests[sequence] for sequence in held if not self._requests[sequence].is_finished()
        )

    def _step_of(self, plan: SchedulerOutput) -> VllmStep:
        # Only sampling can run out of memory and be tried again, and its need grows with the sequences. So
        # only their number is held to the budget, and the tokens count as if they were.
        step = VllmStep(plan=plan, num_tokens=min(plan.total_num_scheduled_tokens, self.budget.num_tokens))
        for request_id, num_tokens in plan.num_scheduled_tokens.items():
            sequence = self._sequences[request_id]
            request = self._requests[sequence]
            stop = request.num_computed_tokens
            if not sequence.num_computed_tokens and not sequence.num_output_tokens:
                self._count_prefix_hits(sequence, stop - num_tokens)
            sequence.num_computed_tokens = stop - num_tokens
            sequence.draft_ids = plan.scheduled_spec_decode_tokens.get(request_id, [])
            step.chunks_by_id[request_id] = Chunk(sequence, stop - num_tokens, stop)
            for index in plan.scheduled_encoder_inputs.get(request_id, ()):
                step.images_to_encode.append(request.mm_features[index])
        step.chunks = list(step.chunks_by_id.values())
        step.sequences = [chunk.sequence for chunk in step.chunks]
        return step

    def _record(self, chunk: Chunk, result: ChunkResult) -> SamplingError | None:
        if (
            chunk.stop + 1 == len(chunk.sequence) == self._max_model_len
            and not chunk.sequence.job.embedding_size
        ):
            chunk = chunk._replace(stop=chunk.stop + 1)  # the token that `_admit` left out needs no logits
        return super()._record(chunk, result)

    def _count_prefix_hits(self, sequence: Sequence, num_hits: int) -> None:
        if self._core.request_block_hasher and not sequence.is_canary:
            sequence.num_cached_tokens = num_hits
            self.tally.prefix_queries += len(sequence)
            self.tally.prefix_hits += num_hits

    def _forget_pages(self, sequence: Sequence) -> None:
        manager = self._scheduler.kv_cache_manager
        block_ids = set().union(*manager.get_block_ids(self._requests[sequence].request_id))
        manager.evict_blocks(block_ids)
        self._suspect_blocks |= block_ids

    def _zero_suspect_blocks(self) -> None:
        """A NaN that a block's last holder left there would get through any attention mask."""
        if self._suspect_blocks:
            blocks = self._scheduler.kv_cache_manager.block_pool.blocks
            free = {number for number in self._suspect_blocks if not blocks[number].ref_cnt}
            self._core.model_executor.broadcast(worker.zero_blocks, sorted(free))
            self._suspect_blocks.clear()

    def _free_pages(self, sequence: Sequence) -> None:
        request = self._requests.pop(sequence)
        del self._sequences[request.request_id]
        self._core.abort_requests([request.request_id])
