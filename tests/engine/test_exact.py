"""On a CPU, a token's logits have the same bits however the engine came to compute them."""

import contextlib
import random
from functools import partial
from unittest.mock import patch

import msgspec
import pytest
import torch
from msgspec.structs import replace

from selfright.cli.launcher.loading import facts_for
from selfright.contract.checks import Check
from selfright.contract.model import Capacity, PageLayout
from selfright.engine import runner as runner_module
from selfright.engine.kernels.choice import fast_backends
from selfright.engine.kernels.kv_pool import FIRST_JOB_PAGE
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning.paging import page_layout
from selfright.engine.runner import Runner
from selfright.engine.sampling.drafts import sample_with_drafts
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import ImageInput, Sequence
from selfright.gateway.apis import APIS
from selfright.guards.loading import load_guard
from support.checkpoints import VISION_MODELS
from support.decoders import CPU, config_of
from support.pictures import image_part, picture
from support.replies import chat, text_part

STORY = "A boat capsizes and comes back up. "
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.8, "logprobs": True, "top_logprobs": 2},
    {"temperature": 1.3, "top_k": 40, "repetition_penalty": 1.2},
    {"temperature": 0.7, "min_p": 0.02, "logprobs": True, "top_logprobs": 7},
]


class Engines:
    """Runs jobs by the real scheduler and runner, and holds all logits to the first of the same context."""

    def __init__(self, name, dtype):
        self.config = config = config_of(name, dtype=dtype)
        checkpoint = map_checkpoint(config.target.family, config.target.folder)
        self.weights = Weights.load(config, checkpoint, None, 0, CPU)
        self.state_pages = page_layout(config).state_pages
        self.logits, self.scores, self.num_compared = {}, {}, 0

    def requests(self, contents):
        guard = load_guard(facts_for(self.config), self.config.limits)
        for seed, content in enumerate(contents):
            body = chat(content, max_tokens=14, ignore_eos=True, seed=seed, **SAMPLINGS[seed % 4])
            task = Check("chat", msgspec.json.encode(body), self.capacity(1000))
            checked = guard.check(task, APIS, lambda attempt: None)
            yield checked.jobs[0], checked.units

    def capacity(self, num_pages):
        slots = self.config.cross_slots_per_image
        return Capacity(
            32, num_pages, 4 * -(-slots // 32), slots, layout=PageLayout(state_pages=self.state_pages)
        )

    def start(self, requests, num_pages, budget, config):
        """A new engine, whose cache is full of NaN."""
        capacity, (backend,) = self.capacity(num_pages), fast_backends("cpu", self.config.dtype)
        model = Models.allocate(self.weights, backend, capacity).target
        model.cache.attention.pool.storage.fill_(torch.nan)
        self.runner = Runner(model, model.num_logits, self.weights.tower, capacity.cross_slots_per_image)
        self.scheduler = Scheduler(capacity, FIRST_JOB_PAGE, budget, config)
        sequences = []
        for job, units in requests:
            images = {key: ImageInput(key, unit, None) for key, unit in units.items()}
            positions = self.config.target.family.positions(job.image_spans, len(job.prompt_ids))
            sequences.append(Sequence(job.seed, job, images, positions, capacity.cross_slots_per_image > 0))
            self.scheduler.add(sequences[-1])
        return sequences

    def step(self):
        step = self.scheduler.schedule()
        with patch.object(runner_module, "sample_with_drafts", partial(self._compare_and_sample, step)):
            assert not self.scheduler.update(self.runner.run(step))
        for sequence in step.sequences:
            for back, score in enumerate(reversed(sequence.take_output().scores)):
                assert self.scores.setdefault((sequence.id, len(sequence) - back), score) == score
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        return step

    def _compare_and_sample(self, step, logits, *rest):
        contexts = [
            (chunk.sequence.id, *chunk.sequence.token_ids[: chunk.stop], *chunk.draft_ids[:count])
            for chunk in step.chunks
            for count in range(len(chunk.draft_ids) + 1)
        ]
        for context, row in zip(contexts, logits, strict=True):
            self.num_compared += context in self.logits
            assert torch.equal(self.logits.setdefault(context, row.clone()), row)
        return sample_with_drafts(logits, *rest)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", "float32"),
        ("llama", "bfloat16"),
        ("mistral", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen3", "bfloat16"),
        ("gpt_oss", "bfloat16"),
        ("qwen3_5_text", "bfloat16"),
        ("qwen3_5", "bfloat16"),  # its heads are wide enough for AMX
        ("gemma3", "bfloat16"),
        ("gemma4", "bfloat16"),
        ("gemma4-moe", "float32"),
        *((name, ("bfloat16", "float32")[index % 2]) for index, name in enumerate(VISION_MODELS)),
    ],
)
@torch.inference_mode()
def test_logits_do_not_depend_on_batches_chunks_caches_drafts_threads_or_crashes(name, dtype):
    engines, chance = Engines(name, dtype), random.Random(f"{name} {dtype}")
    assert engines.weights.is_batch_invariant
    contents = [STORY * 30, STORY * 30 + "Why?", "Why do boats float?", STORY * 4]
    if engines.config.takes_images:
        image = image_part(picture(120, 90))
        contents[1:3] = [image, text_part("What is it?")], [text_part(STORY), image]
    requests = list(engines.requests(contents))

    replies = []
    for request in requests:
        (sequence,) = engines.start([request], 200, Budget(4096, 1), SchedulerConfig(1))
        while not sequence.finish_reason:
            engines.step()
        replies.append(sequence.token_ids)

    num_pages = max(map(len, replies)) // 32 + 8 + 6 * engines.state_pages
    config = SchedulerConfig(4, caches_prefixes=True, num_draft_tokens=3)
    happened = set()
    while requests:
        budget = max(chance.randint(40, 300), engines.config.max_bidirectional_tokens)
        sequences = engines.start(requests, num_pages, Budget(budget, 4), config)
        num_tokens = sum(map(len, sequences))
        # It crashes once it has given some tokens.
        while not engines.scheduler.is_idle and sum(map(len, sequences)) < num_tokens + 20:
            with threads(chance.choice([1, 3, 5])):
                step = engines.step()
            happened |= {"batch"} if len(step.chunks) > 1 else set()
            for sequence, start, stop in step.chunks:
                happened |= {"chunk"} if 0 < start < stop - 4 else set()
                if not sequence.is_running or sequence.num_uncomputed_tokens > 1:
                    continue
                if chance.random() < 0.15:
                    happened.add("preemption")
                    engines.scheduler._requeue(sequence)
                elif chance.random() < 0.5 and not engines.state_pages:
                    right = replies[sequence.id][len(sequence) : -1][:2]
                    room = min(sequence.job.max_length - 1, 32 * len(sequence.pages)) - len(sequence)
                    engines.scheduler.set_drafts({sequence: [*right, 5][:room]})
        happened |= {"draft"} if engines.scheduler.tally.accepted_tokens else set()
        assert all(each.token_ids == replies[each.id][: len(each)] for each in sequences)
        requests = [
            (replace(job, output_ids=each.token_ids[len(job.prompt_ids) :]), units)
            for (job, units), each in zip(requests, sequences, strict=True)
            if not each.finish_reason
        ]
    assert happened == {"batch", "chunk", "preemption"} | (set() if engines.state_pages else {"draft"})
    assert engines.num_compared >= 4 * 14
