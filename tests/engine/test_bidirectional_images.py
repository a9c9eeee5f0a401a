"""Images whose tokens attend to each other both ways: in the attention back ends, and in the scheduler."""

import contextlib
import random

import pytest
import torch

from selfright.contract.images import ImageSpan, ImageUnit
from selfright.contract.jobs import Job
from selfright.contract.model import Capacity
from selfright.engine.device.forward_batch import ForwardBatch, Segment
from selfright.engine.kernels import choice
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import KernelError, check_backend
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.recovery import RecoveryPolicy
from selfright.engine.sampling.outcomes import Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import ImageInput, Sequence
from selfright.engine.scheduling.step import ChunkResult, Result
from support.decoders import CPU, spec_of

pytest.importorskip("triton")

from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.flash import FlashAttention
from support.kernel_checks import PagedSequence
from support.triton_on_cpu import interpreting, short_splits

PAGE = 4
SPEC = spec_of(4, 1, 16)._replace(has_bidirectional_images=True)


def test_each_image_becomes_a_segment_of_its_own():
    segments = [Segment([1], 5, 15), Segment([2], 7, 8), Segment([3], 20, 26)]
    batch = ForwardBatch(segments, [], bidirectional_rows=[(2, 6), (6, 10), (11, 14)])
    assert [(each.pages, each.start, each.stop, each.is_causal) for each in batch.split_segments()] == [
        ([1], 5, 7, True),
        ([1], 7, 11, False),
        ([1], 11, 15, False),
        ([2], 7, 8, True),
        ([3], 20, 23, False),
        ([3], 23, 26, True),
    ]


@pytest.fixture(params=["reference", "compiled", "triton"])
def backend(request):
    with contextlib.ExitStack() as stack:
        if request.param == "triton":
            stack.enter_context(interpreting())
            stack.enter_context(short_splits())
            yield TritonAttention
        else:
            yield (
                AttentionBackend
                if request.param == "reference"
                else choice.fast_backends("cpu", torch.float32)[0]
            )


def attend_in_image(sequence, start, stop):
    metadata = sequence.attention.metadata([Segment(sequence.pages, start, stop, is_causal=False)])
    return sequence.attention.attend(0, metadata, sequence.queries[start:stop])


@pytest.mark.parametrize("window", [None, 9, 60])
def test_a_row_sees_to_its_images_end_and_back_to_its_own_window(backend, window):
    sequence = PagedSequence(backend, SPEC._replace(window=window), 96, 32, torch.float32, CPU)
    for start, stop in [(0, 12), (50, 75), (74, 75)]:
        for position, row in enumerate(attend_in_image(sequence, start, stop), start):
            seen = slice(max(0, position + 1 - window) if window else 0, stop)
            assert sequence.error({position: row}, seen) < 1e-5


def test_the_start_finds_out_a_back_end_that_keeps_images_causal():
    class Causal(AttentionBackend):
        def metadata(self, segments):
            return super().metadata([Segment(each.pages, each.start, each.stop) for each in segments])

    check_backend(Causal, spec_of(4, 1, 16), 32, torch.float32, CPU)
    with pytest.raises(KernelError):
        check_backend(Causal, SPEC, 32, torch.float32, CPU)


def test_flash_attention_is_not_chosen_for_such_a_model(monkeypatch):
    monkeypatch.setattr(choice, "fast_backends", lambda *_: [FlashAttention, TritonAttention])
    monkeypatch.setattr(choice, "check_backend", lambda *_, **__: None)
    chosen = [
        choice.choose_backend([spec], 256, torch.float16, KernelChecks(CPU), None)
        for spec in (spec_of(4, 1, 16), SPEC)
    ]
    assert chosen == [FlashAttention, TritonAttention]


def sequence_of(parts, max_tokens=2):
    """Each part is a number of text tokens, or an image's key and length."""
    token_ids, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(ImageSpan(part[0], len(token_ids), part[1], is_bidirectional=True))
        token_ids += [9] * part[1] if isinstance(part, tuple) else [part] * part
    images = {span.key: ImageInput(span.key, ImageUnit(None), None) for span in spans}
    return Sequence(
        0, Job(prompt_ids=token_ids, seed=0, max_tokens=max_tokens, image_spans=tuple(spans)), images
    )


def scheduler_of(num_tokens, *sequences):
    config = SchedulerConfig(8, caches_prefixes=True)
    scheduler = Scheduler(Capacity(PAGE, 1000), 2, Budget(num_tokens, 8), config)
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def finish(scheduler, step):
    results = [ChunkResult(tokens=[Sampled(1, None)] * chunk.needs_token) for chunk in step.chunks]
    scheduler.update(Result(step, results, {image.key: "features" for image in step.images}))
    for chunk in step.chunks:
        if chunk.sequence.finish_reason:
            scheduler.remove(chunk.sequence)
    return step


def test_under_any_traffic_and_lack_of_memory_no_step_ends_inside_an_image():
    num_starts_inside = num_over_budget = 0
    for seed in range(60):
        chance = random.Random(seed)
        kinds = [1, 3, 7, ("a", 10), ("b", 12), ("c", 5)]
        to_come = [sequence_of(chance.choices(kinds, k=3), chance.randint(1, 9)) for _ in range(12)]
        sequences, scheduler = to_come.copy(), scheduler_of(chance.choice([12, 13, 30]))
        policy = RecoveryPolicy(scheduler)
        for _ in range(2000):
            if to_come and (scheduler.is_idle or chance.random() < 0.4):
                scheduler.add(to_come.pop())
            if scheduler.is_idle:
                break
            step = scheduler.schedule()
            for sequence, start, stop in step.chunks:
                assert not any(span.start < stop < span.stop for span in sequence.job.image_spans)
                num_starts_inside += any(span.start < start < span.stop for span in sequence.job.image_spans)
            assert step.num_tokens <= scheduler.full_budget.num_tokens
            if step.num_tokens > scheduler.budget.num_tokens:
                assert step.is_indivisible
                num_over_budget += 1
            if chance.random() < 0.05:
                assert not policy.after_out_of_memory(step, "").culprits
            else:
                policy.after_step(finish(scheduler, step), {})
        assert all(sequence.finish_reason for sequence in sequences), seed
    assert num_starts_inside > 20
    assert num_over_budget > 20


def test_streams_and_an_image_that_fills_a_step_take_turns():
    streams = [sequence_of([1], max_tokens=99) for _ in range(4)]
    album = sequence_of([1, *((key, 15) for key in "abcd")])
    scheduler = scheduler_of(16, *streams, album)
    for _ in range(10):
        finish(scheduler, scheduler.schedule())
    assert album.finish_reason
    assert min(stream.num_output_tokens for stream in streams) >= 5


def test_short_prompts_cannot_keep_an_image_out():
    with_image = sequence_of([3, ("a", 14), 20])
    scheduler = scheduler_of(16, with_image)
    for _ in range(3):
        scheduler.add(sequence_of([3], max_tokens=1))
        finish(scheduler, scheduler.schedule())
    assert with_image.num_computed_tokens >= 17


def test_an_image_that_never_fits_in_memory_fails_alone():
    large, small = sequence_of([2, ("a", 12), 1]), sequence_of([2, ("b", 4), 1], max_tokens=20)
    scheduler = scheduler_of(32, large, small)
    policy, blamed = RecoveryPolicy(scheduler), []
    for _ in range(100):
        step = scheduler.schedule()
        if step.num_tokens <= 8:
            policy.after_step(finish(scheduler, step), {})
            continue
        for culprit in policy.after_out_of_memory(step, "").culprits:
            blamed.append(culprit)
            scheduler.remove(culprit)
    assert (blamed, small.finish_reason) == ([large], "length")
