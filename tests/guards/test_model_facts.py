"""The guards work from a model's files alone, even for an architecture that the native engine refuses."""

import json

import pytest

from selfright.contract.checks import Check
from selfright.contract.errors import Code, Refusal, StartupError
from selfright.contract.model import Capacity, Limits
from selfright.contract.settings import Settings
from selfright.engine.planning.config import EngineConfig
from selfright.gateway.apis import APIS
from selfright.guards.loading import load_guard
from selfright.guards.model_facts import ModelFacts
from support import oracle
from support.checkpoints import checkpoint

MESSAGES = [{"role": "user", "content": "Why do boats float?"}]


def facts_of(name):
    return ModelFacts(Settings(model=str(checkpoint(name))), checkpoint(name))


def check(facts, **fields):
    guard = load_guard(facts, Limits("cpu", facts.context_length, 8, 512))
    body = json.dumps({"messages": MESSAGES} | fields).encode()
    return guard.check(Check("chat", body, Capacity(32, 10_000)), APIS, lambda attempt: None)


@pytest.fixture(scope="module")
def bloom():
    return facts_of("bloom")


def test_requests_are_checked_for_a_model_that_the_native_engine_refuses(bloom):
    with pytest.raises(StartupError, match="BloomForCausalLM"):
        EngineConfig.read(bloom.settings, is_local=False)
    (job,) = check(bloom, guided_json={"type": "object"}).jobs
    tokenizer = oracle.load_tokenizer(bloom.folder)
    assert job.prompt_ids == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert job.max_length == bloom.config.max_position_embeddings
    assert tokenizer.eos_token_id in job.stop_token_ids
    assert job.grammar is not None


def test_the_limits_of_such_a_model_are_enforced(bloom):
    size, length = bloom.config.vocab_size, bloom.config.max_position_embeddings
    assert check(bloom, logit_bias={size - 1: 1}).jobs[0].sampling.logit_bias == {size - 1: 1}
    for fields, code in [
        ({"logit_bias": {size: 1}}, Code.TOKEN_ID_OUT_OF_RANGE),
        ({"max_tokens": length}, Code.CONTEXT_LENGTH_EXCEEDED),
    ]:
        with pytest.raises(Refusal) as refusal:
            check(bloom, **fields)
        assert refusal.value.problem.code == code


def test_a_vision_model_without_an_image_planner_serves_text_and_refuses_images():
    facts = facts_of("mllama")
    assert facts.vocabulary.num_embeddings == facts.vocabulary.num_logits + 8
    assert check(facts).jobs[0].prompt_ids.count(facts.tokenizer.bos_token_id) == 1
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(Refusal, match="served without its vision tower"):
        check(facts, messages=[{"role": "user", "content": [image]}])
