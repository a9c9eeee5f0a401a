"""The guards before an engine that takes whole images, resolves its own limits and serves adapters."""

import json

import numpy as np
import pytest

from selfright.contract.checks import Check
from selfright.contract.errors import Code, Refusal, StartupError
from selfright.contract.model import Capacity, Limits
from selfright.contract.settings import Settings
from selfright.gateway.apis import APIS
from selfright.guards.loading import load_guard
from selfright.guards.model_facts import ModelFacts
from support import oracle
from support.checkpoints import checkpoint
from support.pictures import image_part, picture

SIZES = [(64, 64), (300, 120), (90, 700), (1000, 999)]
TEXT = {"type": "text", "text": "What is in this picture?"}


def checker(folder, **settings):
    facts = ModelFacts.with_processor(Settings(model=str(folder), engine="vllm", **settings), folder)
    guard = load_guard(facts, Limits("cpu", facts.context_length, 8, 512))

    def check(*parts, route="chat", capacity=None, **fields):
        body = {"messages": [{"role": "user", "content": [*parts, TEXT]}]} if route == "chat" else {}
        task = Check(route, json.dumps(body | fields).encode(), Capacity(32, 10_000, **capacity or {}))
        return guard.check(task, APIS, lambda attempt: None)

    return check


def refusal_of(check, *parts, **fields):
    with pytest.raises(Refusal) as refusal:
        check(*parts, **fields)
    return refusal.value.problem


@pytest.fixture(scope="module")
def qwen():
    return checker(checkpoint("qwen2_5_vl"), lora_modules={"one": "/one", "two": "/two"})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", {}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 64}),
        ("llava_next", {}),
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 64**2, "longest_edge": 128**2}}),
    ],
)
def test_a_prompt_is_the_processors_own(name, options):
    check = checker(checkpoint(name), mm_processor_kwargs=options)
    for sizes in (SIZES[:2], SIZES[2:]):
        parts = [image_part(picture(*size)) for size in sizes]
        expected = oracle.chat_inputs(
            checkpoint(name), [{"role": "user", "content": [*parts, TEXT]}], **options
        )
        assert check(*parts).jobs[0].prompt_ids == expected["input_ids"][0].tolist()


def test_a_span_covers_an_images_tokens_and_its_unit_is_the_whole_image():
    folder, images = checkpoint("idefics3"), [picture(300, 120), picture(64, 80)]
    checked = checker(folder)(*map(image_part, images))
    token_ids = list(checked.jobs[0].prompt_ids)
    for span, image in reversed(list(zip(checked.jobs[0].image_spans, images, strict=True))):
        token_ids[span.start : span.stop] = span.placeholder_ids
        pixels = checked.units[span.key].pixels
        assert (pixels.shape, pixels.data) == (np.asarray(image).shape, image.tobytes())
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, TEXT]}]
    text = oracle.load_processor(folder).apply_chat_template(messages, add_generation_prompt=True)
    assert token_ids == oracle.load_tokenizer(folder).encode(text)


def test_an_image_is_held_to_the_engines_own_limits(qwen):
    part = image_part(picture(280, 280))  # 20 by 20 patches, merged in fours
    assert qwen(part, capacity={"max_image_tokens": 100}).jobs[0].image_spans[0].length == 100
    problem = refusal_of(qwen, part, capacity={"max_image_tokens": 99})
    assert (problem.code, "costs 100 tokens" in problem.message) == (Code.IMAGE_EXCEEDS_BATCH_BUDGET, True)
    short = {"limits": Limits("cpu", 99, 8, 512)}
    assert refusal_of(qwen, part, capacity=short).code == Code.CONTEXT_LENGTH_EXCEEDED
    assert qwen(capacity={"limits": Limits("cpu", 9000, 8, 512)}).jobs[0].max_length == 9000


def test_low_detail_shrinks_an_image_and_a_strip_is_refused(qwen):
    (unit,) = qwen(image_part(picture(2048, 512), "low")).units.values()
    assert unit.pixels.shape == (256, 1024, 3)
    assert "at most 200 times" in refusal_of(qwen, image_part(picture(2010, 10))).message


def test_what_the_engine_cannot_do_is_refused_by_name(qwen):
    capacity = {"unsupported": (("prompt_logprobs", "it speculates"), ("images", "it has no tower"))}
    assert qwen(capacity=capacity).jobs
    assert "it has no tower" in refusal_of(qwen, image_part(picture(64, 64)), capacity=capacity).message
    problem = refusal_of(qwen, route="completions", capacity=capacity, prompt="A b", echo=True, logprobs=1)
    assert (problem.code, problem.param) == (Code.UNSUPPORTED_PARAMETER, "echo")


def test_each_adapter_has_its_own_jobs_and_fingerprint(qwen):
    checked = [qwen(model=name) for name in (None, "one", "two")]
    assert [(each.jobs[0].adapter, each.options.adapter) for each in checked] == [
        (name, name) for name in ("", "one", "two")
    ]
    assert len({each.fingerprint for each in checked}) == 3
    assert refusal_of(qwen, model="three").code == Code.MODEL_NOT_FOUND


def test_a_processor_that_fails_stops_the_start_unless_only_text_is_served():
    options = {"mm_processor_kwargs": {"size": {"longest_edge": "wide"}}}
    with pytest.raises(StartupError, match="Correct --mm-processor-kwargs"):
        checker(checkpoint("idefics3"), **options)
    assert checker(checkpoint("idefics3"), language_model_only=True, **options)().jobs
