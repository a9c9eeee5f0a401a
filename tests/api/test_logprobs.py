"""Logprobs of replies and of prompts, against transformers."""

import pytest
import torch

from support import oracle
from support.replies import chat

PROMPT = "A wave rolled the boat over; it came back up with everyone still aboard. " * 3
SCORE = {"echo": True, "logprobs": 1, "max_tokens": 0}


def close_to(expected):
    return pytest.approx(expected, abs=1e-3)


def test_logprobs_are_the_models_own_whatever_the_sampling(llama):
    fields = {"temperature": 3, "frequency_penalty": 1, "seed": 1, "return_tokens_as_token_ids": True}
    body = chat("Hi", logprobs=True, top_logprobs=20, max_tokens=8, return_token_ids=True, **fields)
    (choice,) = llama.answer(body)["choices"]
    with torch.inference_mode():
        logits = oracle.load_model(llama.folder)(
            torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]])
        )
    rows = logits.logits[0, -9:-1].log_softmax(-1)
    for row, token_id, entry in zip(rows, choice["token_ids"], choice["logprobs"]["content"], strict=True):
        top = row.topk(20)
        assert (entry["token"], entry["logprob"]) == (f"token_id:{token_id}", close_to(row[token_id].item()))
        assert [each["token"] for each in entry["top_logprobs"]] == [f"token_id:{i}" for i in top.indices]
        assert [each["logprob"] for each in entry["top_logprobs"]] == close_to(top.values.tolist())


@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_a_prompt_is_scored_without_generating_also_when_it_is_cached(request, model):
    server = request.getfixturevalue(model)
    expected = oracle.prompt_logprobs(server.folder, PROMPT)
    for _ in range(2):
        reply = server.answer({"prompt": PROMPT} | SCORE)
        (choice,) = reply["choices"]
        assert (choice["text"], reply["usage"]["completion_tokens"]) == (PROMPT, 0)
        assert choice["logprobs"]["token_logprobs"] == close_to(expected)
        assert [each is None for each in choice["logprobs"]["top_logprobs"]] == [e is None for e in expected]


def test_a_batch_of_token_arrays_is_scored(llama):
    prompts = [[40], [40, 300, 7], list(range(600))]
    choices = llama.answer({"prompt": prompts} | SCORE)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        assert choice["logprobs"]["token_logprobs"] == close_to(oracle.prompt_logprobs(llama.folder, prompt))


def test_a_prompt_token_that_has_no_logit_has_no_score(mllama):
    prompt = "Look: <|image|> here"
    scores = mllama.answer({"prompt": prompt} | SCORE)["choices"][0]["logprobs"]["token_logprobs"]
    assert scores.count(None) == 2
    assert scores == close_to(oracle.prompt_logprobs(mllama.folder, prompt))


@pytest.mark.parametrize(
    ("model", "prompt"), [("llama", "<|im_start|>user\nThe boat"), ("mistral", "Hello the boat[/INST]")]
)
def test_offsets_point_at_each_token_in_the_echoed_text(request, model, prompt):
    body = (
        {"prompt": [prompt, "The sea"], "n": 2, "guided_choice": [" came back"]} | SCORE | {"max_tokens": 20}
    )
    choices = request.getfixturevalue(model).answer(body)["choices"]
    assert [choice["text"] for choice in choices] == [f"{p} came back" for p in body["prompt"] for _ in "12"]
    text, logprobs = choices[1]["text"], choices[1]["logprobs"]
    offsets = logprobs["text_offset"]
    cut = [text[start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)]
    # The BOS and the space before the first word are the tokenizer's, and not in the text.
    tokens = (
        logprobs["tokens"] if model == "llama" else ["", logprobs["tokens"][1][1:], *logprobs["tokens"][2:]]
    )
    assert cut == tokens


def test_a_streamed_echo_adds_up_to_the_whole_one(llama):
    body = {"prompt": PROMPT, "seed": 1} | SCORE | {"max_tokens": 20}
    (whole,) = llama.answer(body)["choices"]
    parts = [choice for event in llama.stream(body) for choice in event["choices"]]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for name in ("tokens", "text_offset", "token_logprobs"):
        assert [each for part in parts for each in part["logprobs"][name]] == close_to(
            whole["logprobs"][name]
        )


def test_prompt_logprobs_in_the_form_of_vllm(llama):
    body = {"prompt": PROMPT, "prompt_logprobs": 2, "max_tokens": 1, "return_token_ids": True}
    (choice,) = llama.answer(body)["choices"]
    first, *rest = choice["prompt_logprobs"]
    own = [entry[str(i)]["logprob"] for entry, i in zip(rest, choice["prompt_token_ids"][1:], strict=True)]
    assert [first, *own] == close_to(oracle.prompt_logprobs(llama.folder, PROMPT))
    assert all({1, 2} <= {rival["rank"] for rival in entry.values()} for entry in rest)
    assert choice["logprobs"] is None
