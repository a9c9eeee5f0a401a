"""Every family equals transformers' `generate` in float32: alone, mixed, and across a kill."""

import pytest

from support import oracle
from support.checkpoints import TEXT_MODELS, VISION_MODELS, checkpoint
from support.pictures import image_part, picture
from support.replies import chat, disturbed, outcome_of, text_part, together
from support.server import Server

MAX_TOKENS = 24
LONG_TEXT = "A self-righting boat capsizes and comes back up with its crew still aboard. " * 8


def conversations(name):
    texts = [chat("Why do boats float?"), chat(LONG_TEXT)]
    if name in TEXT_MODELS:
        return [each["messages"] for each in texts]
    first, second = image_part(picture(300, 200)), image_part(picture(90, 260, seed=1))
    between_turns = [
        {"role": "user", "content": [text_part("Look at this."), first]},
        {"role": "assistant", "content": "I see it."},
        {"role": "user", "content": [second, text_part("And this?")]},
    ]
    pictured = [chat([first, text_part("What is it?")]), chat([first, second, text_part("Compare them.")])]
    return [*(each["messages"] for each in texts + pictured), between_turns]


@pytest.fixture(scope="module", params=TEXT_MODELS + VISION_MODELS)
def served(request):
    """With a budget so small that prompts and images span steps."""
    model = checkpoint(request.param)
    with Server(
        model, "--dtype", "float32", "--max-num-batched-tokens", 48, "--generation-config", "vllm"
    ) as server:
        cases = conversations(request.param)
        bodies = [
            {"messages": each, "temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
            for each in cases
        ]
        yield server, bodies, [oracle.greedy(model, each, MAX_TOKENS) for each in cases]


def test_alone(served):
    server, bodies, answers = served
    for body, answer in zip(bodies, answers, strict=True):
        (choice,) = server.answer(body | {"logprobs": True})["choices"]
        assert choice["prompt_token_ids"] == answer.prompt_ids
        assert choice["token_ids"] == answer.output_ids
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(answer.logprobs, abs=2e-3)


def test_mixed_in_one_batch(served):
    server, bodies, answers = served
    outcomes = together(server, [body | {"cache_salt": "mixed"} for body in bodies])
    assert [outcome.choices[0].token_ids for outcome in outcomes] == [each.output_ids for each in answers]


def test_across_a_kill(served):
    server, bodies, _ = served
    long_ones = [body | {"max_tokens": 300, "ignore_eos": True} for body in bodies]
    undisturbed = [outcome_of(server.answer(body)) for body in long_ones]
    assert disturbed(server, long_ones, server.kill_engine) == undisturbed
