"""Prefix and image caching, and a cache too small for everyone."""

import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.replies import chat, outcome_of, text_part, together
from support.server import Server
from support.streams import sampled

PREFACE = "The lifeboat left the harbour at dawn, with seven hands aboard. " * 10
GREEDY = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}


@pytest.fixture(scope="module", params=["llava", "mllama"])
def model(request):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def server(model):
    with Server(
        model, "--dtype", "float32", "--generation-config", "vllm", "--enable-fault-injection"
    ) as server:
        yield server


def num_cached(server, model, content, earlier=(), **fields):
    """Whatever is reused, the answer is the oracle's."""
    body = chat(content, **GREEDY, **fields)
    body["messages"][:0] = earlier
    answer = server.answer(body)
    assert answer["choices"][0]["token_ids"] == oracle.greedy(model, body["messages"], 8).output_ids
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_second_question_reuses_the_prefix_unless_its_salt_differs(server, model):
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert num_cached(server, model, PREFACE + "Who?") == 0
    reused = num_cached(server, model, PREFACE + "When?")
    assert reused >= 96
    assert num_cached(server, model, PREFACE + "When?", cache_salt="another tenant") == 0
    assert server.metric("vllm:prefix_cache_hits_total") == hits + reused


def test_an_image_is_known_by_its_content(server, model):
    def about(seed, question):
        return num_cached(server, model, [image_part(picture(120, 90, seed)), text_part(PREFACE + question)])

    assert about(1, "What?") == 0
    assert about(1, "Where?") >= 96
    assert about(2, "Where?") == 0


def test_text_before_an_image_is_shared_only_where_it_cannot_see_the_image(server, model):
    earlier = [{"role": "user", "content": "Before: " + PREFACE}, {"role": "assistant", "content": "Yes."}]

    def about(seed):
        return num_cached(server, model, [image_part(picture(120, 90, seed)), text_part("So?")], earlier)

    about(3)
    assert (about(4) == 0) == (model.name == "mllama")


def test_pages_that_gave_nan_are_not_reused(server, model):
    content = "Spoiled. " + PREFACE
    num_cached(server, model, content)
    server.inject("nan", seed=9)
    server.refusal(chat(content, seed=9), 422)
    assert num_cached(server, model, content) == 0


def test_preemption_changes_no_text():
    bodies = [sampled(seed, max_tokens=150) for seed in range(6)]
    with Server(
        checkpoint("qwen3"), "--dtype", "float32", "--max-model-len", 256, "--kv-cache-memory-bytes", "400KiB"
    ) as server:
        alone = [outcome_of(server.answer(body)) for body in bodies]
        assert together(server, bodies) == alone
        assert server.metric("vllm:num_preemptions_total") > 0
        server.wait_until_idle()
