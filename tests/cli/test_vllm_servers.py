"""What vLLM's flags do to a running server."""

import math

import pytest

from selfright.guards.text.template import ChatTemplate
from support import oracle
from support.checkpoints import checkpoint
from support.replies import chat, text_part
from support.server import Server

TEMPLATE = "{{ greeting }} {{ name }}: {{ messages[0].content }}"


@pytest.fixture(scope="module")
def text_only():
    """A vision model whose cache holds less than its context of 16,384 tokens."""
    flags = ["--language-model-only", "--max-model-len", "auto", "--kv-cache-memory-bytes", "1MiB"]
    flags += ["--max-logprobs", 100, "--dtype", "float32", "-cc.cudagraph_mode=NONE"]
    flags += ["--chat-template", TEMPLATE, "--chat-template-content-format", "openai"]
    flags += ["--default-chat-template-kwargs", '{"greeting": "Ahoy", "name": "crew"}']
    with Server(checkpoint("mllama"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def thinker():
    flags = [
        "--max-logprobs",
        -1,
        "--max-model-len",
        -1,
        "--disable-fastapi-docs",
        "--max-num-batched-tokens",
        4096,
    ]
    flags += ["--default-chat-template-kwargs.enable_thinking", "false"]
    with Server(checkpoint("qwen3"), *flags) as server:
        yield server


def prompt_of(server, body):
    tokens = server.post("/tokenize", body).json()["tokens"]
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_an_automatic_length_is_what_the_cache_holds_and_can_be_filled(text_only):
    (model,) = text_only.get("/v1/models").json()["data"]
    length = model["max_model_len"]
    assert length == text_only.status["load"]["cache_tokens"] < 16384
    assert text_only.post("/tokenize", {"prompt": "Hi"}).json()["max_model_len"] == length

    body = {"prompt": [5] * length, "max_tokens": 2, "ignore_eos": True}
    assert f"maximum context length is {length} tokens" in text_only.refusal(body)["message"]
    assert text_only.answer(body | {"truncate_prompt_tokens": -1})["usage"]["total_tokens"] == length


def test_an_automatic_length_is_at_most_the_models(thinker):
    assert thinker.status["load"]["cache_tokens"] > 4096
    assert thinker.get("/v1/models").json()["data"][0]["max_model_len"] == 4096


def test_a_language_model_alone_refuses_images_and_scores_text_as_the_whole_model(text_only):
    error = text_only.refusal(chat([{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]))
    assert "--language-model-only" in error["message"]
    body = {"prompt": "The boat came back up.", "echo": True, "logprobs": 0, "max_tokens": 0}
    scores = text_only.answer(body)["choices"][0]["logprobs"]["token_logprobs"]
    assert scores == pytest.approx(oracle.prompt_logprobs(checkpoint("mllama"), body["prompt"]), abs=1e-3)


def test_a_requests_template_variables_beat_the_defaults(text_only, thinker):
    assert "Ahoy crew:" in prompt_of(text_only, chat("Hi"))
    assert "Ahoy cook:" in prompt_of(text_only, chat("Hi", chat_template_kwargs={"name": "cook"}))
    assert "</think>" in prompt_of(thinker, chat("Hi"))
    assert "</think>" not in prompt_of(thinker, chat("Hi", chat_template_kwargs={"enable_thinking": True}))


def test_the_template_gets_content_in_the_format_that_was_chosen(text_only):
    assert prompt_of(text_only, chat("Hi")).endswith(str([text_part("Hi")]))
    template = ChatTemplate("{% for part in messages[0].content %}{{ part.text or '.' }}{% endfor %}", {})
    turns = [{"role": "user", "content": [text_part("Hi")]}]
    assert [template.render(turns, {}, form) for form in ("auto", "string")] == ["Hi", ".."]


def test_max_logprobs_is_the_limit(text_only):
    body = {"prompt": "Hi", "max_tokens": 1, "return_tokens_as_token_ids": True}
    (top,) = text_only.answer(body | {"logprobs": 100, "temperature": 0})["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    assert len(top) == 100
    for request, param in [
        (body | {"logprobs": 101}, "logprobs"),
        (body | {"prompt_logprobs": -1}, "prompt_logprobs"),
        (chat("Hi", logprobs=True, top_logprobs=101), "top_logprobs"),
    ]:
        error = text_only.refusal(request)
        assert error["param"] == param
        assert "at most 100; lower it, or start with a larger --max-logprobs" in error["message"]
    schemas = text_only.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["ChatRequest"]["properties"]["top_logprobs"]["maximum"] == 100


def test_the_whole_vocabulary_is_given_but_not_for_a_whole_step_of_positions(thinker):
    (choice,) = thinker.answer(chat("Hi", logprobs=True, top_logprobs=-1, max_tokens=1))["choices"]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert sum(math.exp(each["logprob"]) for each in top) == pytest.approx(1, abs=1e-4)
    error = thinker.refusal({"prompt": [5] * 4000, "prompt_logprobs": -1, "max_tokens": 1})
    assert "for 4000 positions at once" in error["message"]


def test_the_openapi_document_can_be_withheld(thinker):
    assert thinker.get("/openapi.json").status_code == 404
