"""What cannot be served is refused with the field, the value and the limit, and harms nobody."""

import pytest

from support import oracle
from support.pictures import image_part, picture
from support.replies import chat

HI = chat("Hi", max_tokens=2)
TOOL = {"type": "function", "function": {"name": "f"}}


def assert_names(error, code, param, *words):
    assert (error["code"], error["param"]) == (code, param)
    assert all(str(word) in error["message"] for word in words), error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"top_k": 0.5}, "top_k", "is 0.5, but it must be an integer"),
        ({"n": True}, "n", "is true, but it must be an integer"),
        ({"n": 512}, "n", "is 512, but it must be at most 128"),
        ({"temperature": "1"}, "temperature", "is '1', but it must be a number"),
        ({"top_p": 1.5}, "top_p", "is 1.5, but it must be at most 1"),
        ({"max_tokens": 0}, "max_tokens", "is 0, but it must be at least 1"),
        ({"min_tokens": 3}, "min_tokens", "is 3, but it must be at most max_tokens, which is 2"),
        ({"seed": 2**64}, "seed", f"must be below {2**64}"),
        ({"stream": "yes"}, "stream", "must be true or false"),
        ({"stop": ["a", ""]}, "stop[1]", "must not be empty"),
        ({"stop": ["a"] * 65}, "stop", "must have at most 64 items, not 65"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5", "is 101, but it must be at most 100"),
        ({"logit_bias": {"the": 1}}, "logit_bias", "keys must be token ids"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": []}, "messages", "must not be empty"),
        ({"messages": ["Hi"]}, "messages[0]", "must be an object."),
        ({"messages": [{"role": "User", "content": "Hi"}]}, "messages[0].role", "'user'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
        (chat([{"type": "text"}]), "messages[0].content[0].text", "is required"),
        (
            chat([{"type": "image_embeds", "image_embeds": {"a": 1}}]),
            "messages[0].content[0].image_embeds.a",
            "1",
        ),
        ({"guided_json": 5}, "guided_json", "must be an object or be a string"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice", "'required'"),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "name": "f"}},
            "tool_choice.function",
            "required",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set messages"),
    ],
)
def test_a_wrong_value(llama, fields, param, complaint):
    assert_names(llama.refusal(HI | fields), "invalid_value", param, param, complaint)


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite(llama, number):
    response = llama.post("/v1/completions", data=f'{{"prompt": "Hi", "temperature": {number}}}')
    assert response.status_code == 400
    assert_names(response.json()["error"], "invalid_value", "temperature", "finite")


@pytest.mark.parametrize(
    ("body", "name", "harmless", "harmful"),
    [
        (HI, "best_of", 1, 2),
        (HI, "modalities", ["text"], ["text", "audio"]),
        (HI, "functions", [], [{"name": "f"}]),
        (HI, "grammar", "", 'root ::= "a"'),
        (HI, "max_new_tokens", None, 5),
        ({"prompt": "Hi"}, "suffix", "", "!"),
        ({"prompt": "Hi"}, "tools", [], [TOOL]),
        ({"prompt": "Hi", "stream": True}, "prompt_logprobs", None, 1),
    ],
)
def test_a_field_that_would_change_the_answer_is_not_ignored(llama, body, name, harmless, harmful):
    assert llama.generate(body | {name: harmless}).status_code == 200
    assert_names(llama.refusal(body | {name: harmful}), "unsupported_parameter", name, name)


@pytest.mark.parametrize("stray", [60000, -1, 2**70])
@pytest.mark.parametrize("name", ["logit_bias", "stop_token_ids", "allowed_token_ids", "prompt"])
def test_a_token_id_out_of_range(llama, name, stray):
    last = len(oracle.load_tokenizer(llama.folder)) - 1
    error = llama.refusal({"prompt": "Hi", name: {stray: 1} if name == "logit_bias" else [5, stray]})
    assert_names(error, "token_id_out_of_range", name, name, stray, f"from 0 to {last}")


def test_an_image_token_past_the_logits_is_legal_only_in_a_prompt(mllama):
    image_id = oracle.load_tokenizer(mllama.folder).convert_tokens_to_ids("<|image|>")
    mllama.answer({"prompt": [5, image_id], "repetition_penalty": 1.5, "bad_words": ["<|image|>"]})
    for name, value in [("logit_bias", {image_id: 1}), ("stop_token_ids", [image_id])]:
        assert_names(mllama.refusal(HI | {name: value}), "token_id_out_of_range", name, image_id - 1)


@pytest.mark.parametrize(("prompt", "param"), [("", "prompt"), ([], "prompt"), (["Hi", ""], "prompt[1]")])
def test_an_empty_prompt_where_no_bos_is_added(llama, prompt, param):
    assert_names(llama.refusal({"prompt": prompt}), "invalid_value", param, "empty")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"prompt": [5] * 16384, "max_tokens": 1}, "prompt", (16384, 16385, "--max-model-len")),
        ({"prompt": [5] * 4, "max_tokens": 16381}, "max_tokens", (16384, 16385)),
        ({"prompt": [5] * 9000, "max_tokens": 1}, "prompt", (8192, 9001, "--kv-cache-memory-bytes")),
        (chat("~" * 2**22), "messages", (2**22, 16384)),
    ],
    ids=["context", "reply", "cache", "hopeless"],
)
def test_a_request_that_never_fits(llama, body, param, words, stream):
    assert_names(llama.refusal(body | {"stream": stream}), "context_length_exceeded", param, *words)


def test_the_context_is_counted_after_the_template_and_can_be_filled(qwen3):
    overhead = qwen3.post("/tokenize", chat("")).json()["count"]
    reply = qwen3.answer(chat("~" * (4094 - overhead), ignore_eos=True))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (4096, "length")
    assert_names(qwen3.refusal(chat("~" * (4096 - overhead))), "context_length_exceeded", "messages", 4097)


def test_constraints_that_leave_no_token(llama):
    error = llama.refusal(HI | {"allowed_token_ids": [5], "guided_choice": ["a"], "stream": True})
    assert "allowed_token_ids" in error["message"]


def test_an_image_for_a_text_model(llama):
    error = llama.refusal(chat([image_part(picture(8, 8))]))
    assert_names(error, "invalid_image", "messages[0].content[0].image_url", "text model")


def test_an_unknown_model(llama):
    assert_names(llama.refusal(HI | {"model": "gpt-4o"}, 404), "model_not_found", "model", "gpt-4o", "boat")


def test_refusals_are_counted_by_code(llama):
    before = llama.metric("selfright_guard_rejections_total", code="token_id_out_of_range")
    llama.refusal({"prompt": [-1]})
    assert llama.metric("selfright_guard_rejections_total", code="token_id_out_of_range") == before + 1
