"""Every family equals transformers' `generate`: alone, mixed, and across a kill."""

import pytest

from support import oracle
from support.checkpoints import (
    GENERAL_MODELS,
    GENERAL_VISION_MODELS,
    TEXT_MODELS,
    VISION_MODELS,
    checkpoint,
    copy_in_bfloat16,
)
from support.pictures import image_part, picture
from support.replies import chat, disturbed, outcome_of, text_part, together
from support.server import Server

MAX_TOKENS = 24
# Of a log-probability. It leaves room for float32 sums in another order, and none for half-precision sums.
TOLERANCE = 2e-3
LONG_TEXT = "A self-righting boat capsizes and comes back up with its crew still aboard. " * 8


def conversations(name):
    texts = [chat("Why do boats float?"), chat(LONG_TEXT)]
    if name not in VISION_MODELS + GENERAL_VISION_MODELS:
        return [each["messages"] for each in texts]
    first, second = image_part(picture(300, 200)), image_part(picture(90, 260, seed=1))
    between_turns = [
        {"role": "user", "content": [text_part("Look at this."), first]},
        {"role": "assistant", "content": "I see it."},
        {"role": "user", "content": [second, text_part("And this?")]},
    ]
    pictured = [chat([first, text_part("What is it?")]), chat([first, second, text_part("Compare them.")])]
    return [*(each["messages"] for each in texts + pictured), between_turns]


@pytest.fixture(scope="module", params=TEXT_MODELS + GENERAL_MODELS + VISION_MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name):
    with serve(checkpoint(name), "--dtype", "float32") as server:
        yield server


def serve(model, *flags, budget=48):
    """With a budget so small that prompts and images span steps."""
    return Server(model, "--max-num-batched-tokens", budget, "--generation-config", "vllm", *flags)


def bodies(name, **fields):
    greedy = {"temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
    return [{"messages": each} | greedy | fields for each in conversations(name)]


def assert_equal_alone(server, name, model):
    for body in bodies(name, logprobs=True):
        answer, (choice,) = oracle.greedy(model, body["messages"], MAX_TOKENS), server.answer(body)["choices"]
        assert choice["prompt_token_ids"] == answer.prompt_ids
        assert choice["token_ids"] == answer.output_ids
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(answer.logprobs, abs=TOLERANCE)


def assert_equal_in_one_batch(server, name, model):
    expected = [oracle.greedy(model, each, MAX_TOKENS).output_ids for each in conversations(name)]
    outcomes = together(server, bodies(name, cache_salt="mixed"))
    assert [outcome.choices[0].token_ids for outcome in outcomes] == expected


def assert_equal_from_inside_a_cached_image(server, name, model):
    """A new question about a known image finds the pages up to the image's last whole one."""
    body = bodies(name)[2] | chat([image_part(picture(300, 200)), text_part("Tell me a story.")])
    reply, answer = server.answer(body), oracle.greedy(model, body["messages"], MAX_TOKENS)
    num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert num_cached
    assert answer.prompt_ids[num_cached] == oracle.load_model(model).config.image_token_id
    assert reply["choices"][0]["token_ids"] == answer.output_ids


def test_alone(server, name):
    assert_equal_alone(server, name, checkpoint(name))


def test_mixed_in_one_batch(server, name):
    assert_equal_in_one_batch(server, name, checkpoint(name))


def test_across_a_kill(server, name):
    long_ones = bodies(name, max_tokens=300, ignore_eos=True)
    undisturbed = [outcome_of(server.answer(body)) for body in long_ones]
    assert disturbed(server, long_ones, server.kill_engine) == undisturbed


def test_float32_on_half_precision_weights_gives_the_answers_of_generate(name, tmp_path):
    """The oracle reads the same rounded weights, so only the arithmetic can differ."""
    model = copy_in_bfloat16(name, tmp_path)
    with serve(model, "--device", "cpu", "--dtype", "float32") as server:
        assert_equal_alone(server, name, model)
        assert_equal_in_one_batch(server, name, model)


@pytest.mark.parametrize("name", GENERAL_VISION_MODELS)
def test_images_on_the_general_backbone(name):
    model = checkpoint(name)
    # A step must hold an image whose tokens attend to each other.
    with serve(model, budget=150 if name in ("gemma4-moe", "gemma4_unified") else 48) as server:
        assert_equal_alone(server, name, model)
        assert_equal_in_one_batch(server, name, model)
        assert_equal_from_inside_a_cached_image(server, name, model)

        pictured = bodies(name, max_tokens=100, ignore_eos=True)[2:]
        undisturbed = together(server, pictured)
        for outcome, body in zip(undisturbed, pictured, strict=True):
            expected = oracle.greedy(model, body["messages"], MAX_TOKENS).output_ids
            assert len(set(expected)) > 5, "a model that repeats itself proves little"
            assert outcome.choices[0].token_ids[:MAX_TOKENS] == expected
        assert disturbed(server, pictured, server.kill_engine) == undisturbed
