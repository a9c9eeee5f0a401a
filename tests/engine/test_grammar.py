import json
import time

import msgspec
import numpy as np
import psutil
import pytest

from selfright.contract.structure import Grammar
from selfright.engine.sampling.grammar import GrammarError, GrammarRuntime
from selfright.guards.structure import StructureGuard
from support.structure import rig, smol_rig

NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["text", "count"],
    "additionalProperties": False,
}
each_backend = pytest.mark.parametrize("backend", ["guidance", "outlines:no-fallback"])


def note_matcher(model, backend, text=""):
    structure = model.plan(None, guided_json=NOTE, guided_decoding_backend=backend)
    return model.runtime.matcher(structure.grammar, model.encode(text))


@each_backend
@pytest.mark.parametrize(("name", "spare_logits"), [("mllama", 0), ("mistral", 0), ("qwen3", 77)])
def test_a_free_string_allows_text_only_at_the_width_of_the_logits(backend, name, spare_logits):
    model = rig(name, spare_logits=spare_logits)
    vocabulary = model.vocabulary
    mask = note_matcher(model, backend, '{"text": "').allowed()
    assert (mask.shape, mask.dtype) == ((vocabulary.num_logits,), np.bool_)
    allowed = set(np.flatnonzero(mask).tolist())
    assert len(allowed) > 300
    assert max(allowed) < vocabulary.num_sampleable
    assert not allowed & vocabulary.special_ids


def test_forced_text_that_spells_the_image_token_is_written_in_ordinary_tokens():
    model = rig("mllama")
    assert model.tokenizer.token_to_id("<|image|>") >= model.vocabulary.num_logits
    walk = model.babble(model.plan(guided_json={"const": "a <|image|> <|eot_id|>"}), seed=0)
    assert model.spell(walk) == '"a <|image|> <|eot_id|>"'
    assert not model.vocabulary.special_ids.intersection(walk)


def test_forced_text_gets_the_usual_tokens_without_sentencepiece_adding_a_space():
    model = rig("mistral")
    walk = model.babble(model.plan(guided_grammar='start: "weather in Paris."'), seed=0)
    assert walk[:-1] == model.encode("weather in Paris.")[:-1]


@each_backend
def test_the_reply_ends_at_the_closing_brace_and_not_before(backend):
    model = rig()
    matcher = note_matcher(model, backend, '{"text": "", "count": 1')
    assert not matcher.is_finished
    assert not matcher.allowed()[model.end_id]
    matcher.accept(*model.encode("}"))
    assert matcher.is_finished
    assert np.flatnonzero(matcher.allowed()).tolist() == [model.end_id]


@each_backend
def test_an_end_token_is_allowed_where_the_text_may_end(backend):
    model = rig()
    grammar = model.plan(guided_regex="a+", guided_decoding_backend=backend).grammar
    with pytest.raises(GrammarError):
        model.runtime.matcher(grammar, [model.end_id])
    matcher = model.runtime.matcher(grammar, model.encode("a"))
    assert matcher.allowed()[model.end_id]
    assert not matcher.is_finished
    matcher.accept(model.end_id)
    assert matcher.is_finished


@each_backend
def test_whitespace_is_bounded(backend):
    model = rig()
    for gap in ("\n", "  ", "\t"):
        with pytest.raises(GrammarError):
            note_matcher(model, backend, '{"text":' + gap)


@each_backend
def test_a_replay_gives_the_masks_of_an_undisturbed_run(backend):
    model = rig("mistral")
    structure = model.plan(guided_json=NOTE, guided_decoding_backend=backend)
    walk = model.babble(structure, seed=1)
    restarted = GrammarRuntime(model.vocabulary, model.tokenizer)
    matcher = model.runtime.matcher(structure.grammar, [])
    for position, token_id in enumerate(walk):
        assert np.array_equal(
            restarted.matcher(structure.grammar, walk[:position]).allowed(), matcher.allowed()
        )
        matcher.accept(token_id)
    assert restarted.matcher(structure.grammar, walk).is_finished


def test_a_dead_end_fails_its_own_matcher_only():
    model = smol_rig()  # it has no token for the byte 4
    grammar = model.plan(guided_regex="(a\x04|b)").grammar
    stuck, other = model.runtime.matcher(grammar, []), model.runtime.matcher(grammar, [])
    stuck.accept(model.tokenizer.token_to_id("a"))
    with pytest.raises(GrammarError, match="No token"):
        stuck.allowed()
    other.accept(model.tokenizer.token_to_id("b"))
    assert other.is_finished


def test_a_step_that_exceeds_its_budget_is_an_error():
    model = rig()
    options = " | ".join(f'"a" "b{number}"' for number in range(3000))
    matcher = model.runtime.matcher(model.plan(guided_grammar='start: "a"').grammar, [])
    with pytest.raises(GrammarError, match="cannot be followed"):
        model.runtime.matcher(
            Grammar("llguidance", f'start: "x" many\nmany: {options}'.encode()), model.encode("xa")
        )
    assert matcher.allowed().any()


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
def test_a_grammar_that_does_not_compile_is_an_error(backend):
    with pytest.raises(GrammarError):
        rig().runtime.matcher(Grammar(backend, b"("), [])


def test_a_model_with_no_end_token_still_finishes():
    model = rig()
    runtime = GrammarRuntime(msgspec.structs.replace(model.vocabulary, end_ids=()), model.tokenizer)
    assert runtime.matcher(
        model.plan(guided_json=NOTE).grammar, model.encode('{"text":"","count":1}')
    ).is_finished


def test_building_starts_no_thread_that_a_fork_would_lose():
    model = rig()
    before = {thread.id for thread in psutil.Process().threads()}
    built = GrammarRuntime(model.vocabulary, model.tokenizer)
    StructureGuard(model.vocabulary, model.tokenizer, None, None)
    built.matcher(model.plan(guided_json=NOTE).grammar, [])
    assert {thread.id for thread in psutil.Process().threads()} <= before


@each_backend
def test_sixteen_masks_take_a_tenth_of_a_30_ms_step(backend):
    model = smol_rig()
    text = json.dumps({"text": "The lifeboat left the harbour before dawn. " * 4, "count": 12})
    token_ids = model.tokenizer.encode(text).ids
    matchers = [note_matcher(model, backend) for _ in range(16)]
    start_s = time.thread_time()
    for token_id in token_ids:
        for matcher in matchers:
            matcher.allowed()
            matcher.accept(token_id)
    step_s = (time.thread_time() - start_s) / len(token_ids)
    print(f"{backend}: {step_s * 1000:.2f} ms a step")
    assert step_s < 0.003
