"""Constraints, on models with random weights: they do nothing right unless they are made to."""

import json
import re

import jsonschema
import pytest

from support import oracle
from support.pictures import image_part, picture
from support.replies import chat, outcome_of, outcome_of_events, text_part
from support.structure import schema_format

VOYAGE = {
    "type": "object",
    "$defs": {
        "port": {"enum": ["Oslo", "Cork"]},
        "leg": {
            "type": "object",
            "properties": {"to": {"$ref": "#/$defs/port"}, "on": {"type": "string", "format": "date"}},
            "required": ["to", "on"],
            "additionalProperties": False,
        },
    },
    "properties": {"note": {"type": "string"}, "leg": {"$ref": "#/$defs/leg"}},
    "required": ["note", "leg"],
    "additionalProperties": False,
}
FLAG = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
FLAG |= {"type": "object"}
TWINS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


def bias(server, strength, is_favoured):
    tokenizer = oracle.load_tokenizer(server.folder)
    width = oracle.load_model(server.folder).get_output_embeddings().out_features
    return {i: strength for i in range(min(width, len(tokenizer))) if is_favoured(tokenizer.decode([i]))}


def answers(server, body):
    """The texts of choices that all ended by themselves."""
    choices = outcome_of(server.answer({"seed": 1, "n": 4, "max_tokens": 600} | body)).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.text for choice in choices]


@pytest.mark.parametrize("backend", ["auto", "outlines", "lm-format-enforcer"])
@pytest.mark.parametrize("parts", [[], [image_part(picture(60, 40))]], ids=["text", "image"])
def test_free_strings_on_a_model_whose_image_token_has_no_logit(mllama, backend, parts):
    """The model is pushed towards every marker, and towards the characters that spell one."""
    pushed = bias(mllama, 100, lambda text: text.startswith("<|")) | bias(
        mllama, 5, lambda text: text in '<|>"'
    )
    body = chat([*parts, text_part("Plan it.")], guided_decoding_backend=backend, logit_bias=pushed)
    restarts = mllama.restarts
    for text in answers(mllama, body | {"response_format": schema_format(VOYAGE)}):
        jsonschema.validate(json.loads(text), VOYAGE, format_checker=jsonschema.FormatChecker())
    assert mllama.restarts == restarts


def test_a_string_that_spells_the_image_token_is_text(mllama):
    body = chat("Hi", guided_json={"const": "<|image|>"}, return_token_ids=True)
    (choice,) = outcome_of(mllama.answer(body)).choices
    assert choice.text == '"<|image|>"'
    assert not set(choice.token_ids) & set(oracle.load_tokenizer(mllama.folder).added_tokens_decoder)


@pytest.mark.parametrize("backend", ["auto", "lm-format-enforcer"])
def test_a_model_that_loves_whitespace_gets_little_and_ends_at_the_brace(mllama, backend):
    pushed = bias(mllama, 30, str.isspace) | bias(mllama, 50, lambda text: text == '"')
    pushed |= bias(mllama, 20, lambda text: text == "}")
    body = chat(
        "Hi", response_format={"type": "json_object"}, guided_decoding_backend=backend, max_tokens=200
    )
    (choice,) = outcome_of_events(mllama.stream(body | {"logit_bias": pushed, "seed": 1})).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.text).keys()
    assert re.fullmatch(r"\{(\S|(?<=[,:]) )*\}", choice.text)
    (spaced,) = outcome_of(mllama.answer(body | {"logit_bias": pushed, "guided_json": FLAG})).choices
    assert spaced.text in ('{"ok": true}', '{"ok": false}')


@pytest.mark.parametrize("model", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": schema_format(FLAG, strict=True)}, r'\{"ok": ?(true|false)\}'),
        ({"structured_outputs": {"json": FLAG}}, r'\{"ok": ?(true|false)\}'),
        ({"guided_json": json.dumps(FLAG)}, r'\{"ok": ?(true|false)\}'),
        ({"structured_outputs": {"regex": r" \d{3}-[a-f]{2}"}}, r" \d{3}-[a-f]{2}"),
        ({"guided_regex": r"\d{3}", "guided_decoding_backend": "guidance"}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["a.b", "né"]}}, r"a\.b|né"),
        ({"structured_outputs": {"grammar": 'start: "x" ("+" "x")?'}}, r"x(\+x)?"),
        ({"guided_grammar": 'root ::= "go " [0-9]'}, r"go \d"),
    ],
)
def test_each_way_to_state_a_constraint(request, model, fields, pattern):
    for body in (chat("Hi"), {"prompt": "Hi"}):
        assert all(
            re.fullmatch(pattern, text) for text in answers(request.getfixturevalue(model), body | fields)
        )


def test_a_regex_whose_automaton_would_be_vast(llama):
    (choice,) = llama.answer(chat("Hi", guided_regex="(a|b)*a(a|b){40}", max_tokens=5))["choices"]
    assert re.fullmatch("[ab]+", choice["message"]["content"])


def test_a_reply_that_is_cut_short_says_length(llama):
    (choice,) = llama.answer(chat("Hi", guided_json=VOYAGE, max_tokens=3))["choices"]
    assert choice["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"properties": {"age": "old"}}, "#/properties/age"),
        ({"properties": {"pin": {"type": "string", "pattern": "^(?=.*a).+$"}}}, "#/properties/pin/pattern"),
        ({"properties": {"tags": TWINS}}, "#/properties/tags/uniqueItems"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_path(llama, schema, path):
    error = llama.refusal(chat("Hi", response_format=schema_format(schema, strict=True), stream=True))
    assert (error["code"], error["param"]) == ("invalid_schema", "response_format.json_schema.schema")
    assert path in error["message"]


@pytest.mark.parametrize(
    "fields",
    [{"guided_json": TWINS}, {"guided_json": FLAG, "stop": ":"}, {"guided_json": FLAG, "stop": "{"}],
)
def test_an_invalid_reply_never_ends_with_stop(llama, fields):
    assert llama.refusal(chat("Hi", **fields), 422)["code"] == "schema_violation"
    *chunks, last = llama.stream(chat("Hi", **fields))
    assert last["error"]["code"] == "schema_violation"
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])
