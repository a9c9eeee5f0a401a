"""Holds the general backbone to `generate` on one architecture, through the real scheduler and runner."""

import random
from typing import NamedTuple

import pytest
import torch
import transformers as hf
from msgspec.structs import replace

from selfright.contract.errors import StartupError
from selfright.contract.jobs import Job, Sampling
from selfright.contract.settings import Settings
from selfright.engine.checks.parity import ParityError, check_parity, release_unchecked_experts
from selfright.engine.device.diagnosis import first_line
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.choice import fast_backends
from selfright.engine.kernels.kv_pool import FIRST_JOB_PAGE
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning.config import EngineConfig
from selfright.engine.planning.footprint import Footprint
from selfright.engine.planning.sizing import empty_capacity
from selfright.engine.runner import Runner
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from support.decoders import CPU
from support.sweep.small_models import VOCAB_SIZE, build_small

_NUM_TOKENS = 6
_NUM_TOP = 5
_random = random.Random(0)
# Longer than a page and a window, shorter than both, and crossing a window during the reply.
PROMPTS = [[_random.randrange(3, VOCAB_SIZE - 16) for _ in range(length)] for length in (45, 2, 9)]


class Reply(NamedTuple):
    token_ids: list[int]
    top_logprobs: list[list[float]]


class Verdict(NamedTuple):
    kind: str  # "exact", "served", "refused", "wrong" or "not built"
    reason: str = ""


def try_architecture(model_type, folder):
    try:
        build_small(model_type, folder)
    except Exception as error:
        return Verdict("not built", f"{type(error).__name__}: {first_line(error)}")
    try:
        engine = SmallEngine(folder, dtype="float32")
    except (StartupError, ParityError) as error:
        return Verdict("refused", str(error))
    try:
        expected = _generated(folder, engine)
    except Exception as error:
        return Verdict("not built", f"generate raises {type(error).__name__}: {first_line(error)}")
    (planned,), loaded_bytes = Footprint.of(engine.config).ranks, engine.weights.num_bytes
    if planned.weights != pytest.approx(loaded_bytes, rel=0.02):
        return Verdict(
            "wrong", f"`check` counts {planned.weights} bytes of weights instead of {loaded_bytes}"
        )
    replies_by_way = engine.replies_in_every_way()
    for way, replies in replies_by_way.items():
        for ours, theirs in zip(replies, expected, strict=True):
            logprobs = [pytest.approx(each, abs=2e-3) for each in theirs.top_logprobs]
            if ours.token_ids != theirs.token_ids or ours.top_logprobs != logprobs:
                return Verdict("wrong", f"{way}: {ours} instead of {theirs}")
    if not engine.weights.is_batch_invariant:
        return Verdict("served", ", ".join(sorted(engine.config.target.trace.audit.varying)))
    for ways in (replies_by_way, SmallEngine(folder, dtype="bfloat16").replies_in_every_way()):
        if differing := [way for way in ways if ways[way] != ways["alone"]]:
            return Verdict("wrong", f"it claims to be exact, but has other bits {differing[0]}")
    return Verdict("exact")


class SmallEngine:
    def __init__(self, folder, dtype):
        """Raises what would stop a server's start."""
        settings = Settings(
            model=str(folder), device="cpu", dtype=dtype, model_impl="transformers", runner="generate"
        )
        self.config = config = EngineConfig.read(settings)
        checkpoint = map_checkpoint(config.target.family, folder)
        empty = empty_capacity(config)
        self._capacity = replace(empty, num_pages=8 * empty.pages_held(2 * config.page_size))
        with torch.inference_mode():
            self.weights = Weights.load(config, checkpoint, None, 0, CPU)
            backends = [*fast_backends("cpu", config.dtype), AttentionBackend]
            backend = next(each for each in backends if each.serves(self.weights.cache_specs))
            self.model = Models.allocate(self.weights, backend, self._capacity).target
            release_unchecked_experts(self.weights.target, checkpoint)
            check_parity(self.model, checkpoint)

    def replies_in_every_way(self):
        alone = [self._replies([prompt])[0] for prompt in PROMPTS]
        halves = [reply.token_ids[: _NUM_TOKENS // 2] for reply in alone]
        rests = self._replies(PROMPTS, outputs=halves)
        return {
            "alone": alone,
            "in a mixed batch": self._replies(PROMPTS),
            "chunked": self._replies(PROMPTS, step_tokens=11),
            "resumed": [
                Reply(half + rest.token_ids, whole.top_logprobs[: len(half)] + rest.top_logprobs)
                for half, rest, whole in zip(halves, rests, alone, strict=True)
            ],
        }

    @torch.inference_mode()
    def _replies(self, prompts, outputs=None, step_tokens=512):
        options = {"seed": 0, "max_tokens": _NUM_TOKENS, "num_top_logprobs": _NUM_TOP}
        sequences = [
            Sequence(0, Job(prompt_ids=prompt, output_ids=output, sampling=Sampling(0), **options))
            for prompt, output in zip(prompts, outputs or [[]] * len(prompts), strict=True)
        ]
        runner = Runner(self.model, self.model.num_logits)
        scheduler = Scheduler(self._capacity, FIRST_JOB_PAGE, Budget(step_tokens, 8), SchedulerConfig(8))
        arriving = sequences.copy()  # one a step, so that prompts meet replies
        while arriving or not scheduler.is_idle:
            if arriving:
                scheduler.add(arriving.pop())
            assert not scheduler.update(runner.run(scheduler.schedule()))
            for sequence in sequences:
                if sequence.finish_reason:
                    scheduler.remove(sequence)
        return [
            Reply(output.token_ids, [[logprob for _, logprob in score.top] for score in output.scores])
            for output in map(Sequence.take_output, sequences)
        ]


@torch.inference_mode()
def _generated(folder, engine):
    # SDPA, which is transformers' default, leaves out a soft cap.
    attention = "eager" if any(spec.soft_cap for spec in engine.weights.cache_specs) else None
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )
    model.generation_config = hf.GenerationConfig(
        max_new_tokens=_NUM_TOKENS, return_dict_in_generate=True, output_logits=True
    )
    replies = []
    for ids in (torch.tensor([prompt]) for prompt in PROMPTS):
        result = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))
        top_logprobs = torch.cat(result.logits).log_softmax(-1).topk(_NUM_TOP).values
        replies.append(Reply(result.sequences[0, ids.shape[1] :].tolist(), top_logprobs.tolist()))
    return replies
