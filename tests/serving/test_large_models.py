"""Real weights on the general backbone. They are too large for `make test`; `make test-large` runs them."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.replies import disturbed, outcome_of
from support.server import Server

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TEST_LARGE_MODELS"), reason="`make test-large` runs it"),
    pytest.mark.timeout(900),
    pytest.mark.parametrize(
        "model",
        ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"],
    ),
]
PROMPTS = [
    "A self-righting lifeboat capsizes in a storm, and comes back up with its crew still aboard. It can do "
    "that because of the way in which it is built. The three things that matter most are",
    "def fibonacci(n):",
]
FLAGS = ["--device", "cpu", "--max-model-len", 256, "--max-num-batched-tokens", 32]


def widened(model):
    """transformers' model in float32. Weights are widened only while they are used, to halve the memory."""
    network, stored = AutoModelForCausalLM.from_pretrained(model, dtype="auto"), {}

    def widen(module, _):
        stored[module] = dict(module._parameters)
        module._parameters.update(
            {name: each.float() for name, each in module.named_parameters(recurse=False)}
        )

    for module in network.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(lambda module, *_: module._parameters.update(stored[module]))
    return network


def test_float32_gives_the_tokens_and_logprobs_of_transformers(model):
    with Server(model, "--dtype", "float32", *FLAGS) as server:
        body = {
            "prompt": PROMPTS,
            "temperature": 0,
            "max_tokens": 24,
            "logprobs": 0,
            "return_token_ids": True,
        }
        choices = server.answer(body)["choices"]
    network = widened(model)
    for choice in choices:
        prompt_ids, token_ids = choice["prompt_token_ids"], choice["token_ids"]
        with torch.inference_mode():
            logits = network(torch.tensor([prompt_ids + token_ids[:-1]])).logits[0, len(prompt_ids) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert token_ids == best.indices.tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=2e-3)


def test_sampled_replies_go_on_unchanged_through_a_kill(model):
    fields = {"seed": 1, "temperature": 1, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    bodies = [{"prompt": prompt} | fields for prompt in PROMPTS]
    # Without kept pages, the new engine computes as a prompt what the old one decoded.
    with Server(model, "--no-keep-pages", *FLAGS) as server:
        assert server.status["engines"][0]["exact"]
        undisturbed = [outcome_of(server.answer(body)) for body in bodies]
        assert disturbed(server, bodies, server.kill_engine) == undisturbed
