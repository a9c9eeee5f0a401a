"""Two ranks of a vision model give what transformers gives, and each holds only its share."""

import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.replies import chat, text_part, together
from support.server import Server

MAX_TOKENS = 16


def conversations():
    first, second = image_part(picture(300, 200)), image_part(picture(90, 260, seed=1))
    contents = ["Why do boats float?", [text_part("Compare"), first, second]]
    return [chat(content)["messages"] for content in contents]


@pytest.fixture(scope="module", params=["llava_next", "mllama"])
def served(request):
    model = checkpoint(request.param)
    flags = "--dtype float32 -tp 2 --max-num-batched-tokens 512 --generation-config vllm"
    with Server(model, *flags.split()) as server:
        bodies = [
            {"messages": each, "temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": True}
            for each in conversations()
        ]
        yield server, model, bodies


def test_two_ranks_equal_transformers_alone_and_in_a_batch(served):
    server, model, bodies = served
    answers = [oracle.greedy(model, body["messages"], MAX_TOKENS) for body in bodies]
    assert len(server.engine_pids()) == 2
    for body, answer in zip(bodies, answers, strict=True):
        (choice,) = server.answer(body | {"logprobs": True})["choices"]
        assert choice["token_ids"] == answer.output_ids
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(answer.logprobs, abs=2e-3)
    outcomes = together(server, [body | {"cache_salt": "mixed"} for body in bodies])
    assert [each.choices[0].token_ids for each in outcomes] == [each.output_ids for each in answers]


def test_the_fullest_rank_holds_only_half_of_each_layer(served):
    server, model, _ = served
    network = oracle.load_model(model)
    whole_bytes = sum(each.nbytes for each in network.parameters())
    layer_bytes = sum(each.nbytes for each in network.get_decoder().layers.parameters() if each.dim() == 2)
    # /status gives the leader's, which also has the embeddings and the vision tower.
    assert layer_bytes / 2 < server.status["engines"][0]["weight_bytes"] <= whole_bytes - layer_bytes / 2
