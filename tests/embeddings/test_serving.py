"""/v1/embeddings on real servers, with the real clients, against sentence-transformers."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from support.checkpoints import checkpoint
from support.embedders import ALL_MODES, TEXTS, assert_same_vectors, build_embedder, projections
from support.server import Server, wait_for

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
EXACT = ("--dtype", "float32")
ROUTE = "/v1/embeddings"
LONG_TEXT = "The lifeboat left the harbour before dawn. " * 60


@pytest.fixture(scope="module")
def server():
    with Server(MINI_LM, *EXACT, "--enable-fault-injection", "--api-key", "secret", key="secret") as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer(MINI_LM, device="cpu")


def embed(server, inputs, **fields):
    reply = server.client.embeddings.create(model="", input=inputs, extra_body=fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def test_it_matches_sentence_transformers_alone_and_in_a_batch(server, oracle):
    texts = [*TEXTS, "query [SEP] TITLE", " ", LONG_TEXT]
    together = embed(server, texts, truncate_prompt_tokens=-1)
    assert_same_vectors(together, oracle.encode(texts))  # far closer than a cosine of 0.9999
    assert_same_vectors([embed(server, text)[0] for text in TEXTS], together[: len(TEXTS)], 1e-5)


def test_floats_base64_token_ids_and_dimensions(server):
    reply = server.post(ROUTE, {"input": TEXTS[0], "user": "ann"}, headers={"X-Request-Id": "floats"}).json()
    vector = reply["data"][0]["embedding"]
    token_ids = server.post("/tokenize", {"prompt": TEXTS[0]}).json()["tokens"]
    assert (reply["object"], reply["model"], reply["data"][0]["object"]) == ("list", MINI_LM, "embedding")
    assert reply["usage"] == {"prompt_tokens": len(token_ids), "total_tokens": len(token_ids)}
    (record,) = server.records_of("floats")
    assert (record["status"], record["prompt_tokens"], record["user"]) == (200, len(token_ids), "ann")

    packed = server.post(ROUTE, {"input": token_ids, "encoding_format": "base64"}).json()
    assert np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4").tolist() == vector
    assert embed(server, [token_ids[1:-1]], add_special_tokens=True)[0].tolist() == vector
    assert_same_vectors(embed(server, TEXTS[0], dimensions=64)[0], vector[:64] / np.linalg.norm(vector[:64]))


@pytest.mark.parametrize(
    ("body", "code", "param", "says"),
    [
        ({"input": ["boat", ""]}, "invalid_value", "input[1]", "is empty"),
        ({"input": []}, "invalid_value", "input", "is empty"),
        ({"input": ["a", "b", LONG_TEXT]}, "context_length_exceeded", "input[2]", "truncate_prompt_tokens"),
        ({"input": "boat " * 10**6}, "context_length_exceeded", "input", "256 tokens"),
        ({"input": [[101, 30522, 102]]}, "token_id_out_of_range", "input[0]", "30521"),
        ({"input": [[101, 2000]]}, "invalid_value", "input[0]", "[101, ..., 102]"),
        ({"input": [{"text": "a"}]}, "invalid_value", "input", "a list of token ids"),
        ({"input": ["a"] * 2049}, "invalid_value", "input", "2048"),
        ({"input": "a", "dimensions": 385}, "invalid_value", "dimensions", "384"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "invalid_value", "truncate_prompt_tokens", "3 to 256"),
        ({"input": "a", "encoding_format": "hex"}, "invalid_value", "encoding_format", "base64"),
        ({"input": "a", "normalize": False}, "unsupported_parameter", "normalize", "leave it out"),
        ({"input": "a", "stream": True}, "invalid_value", "stream", "stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, body, code, param, says):
    response = server.post(ROUTE, body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, code, param)
    assert says in error["message"]


def test_it_needs_the_key_and_says_that_it_does_not_chat(server):
    assert server.post(ROUTE, {"input": "a"}, headers={"Authorization": "Bearer guess"}).status_code == 401
    assert (
        "is an embedding model" in server.refusal({"messages": [{"role": "user", "content": "a"}]})["message"]
    )
    assert server.status["embedding_size"] == 384


def test_langchain_is_told_what_to_set_and_then_works(server, oracle, monkeypatch):
    # tiktoken would download its vocabulary. Any other than the model's serves here.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    options = {"model": MINI_LM, "base_url": f"{server.url}/v1", "api_key": server.key}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(TEXTS)
    vectors = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_documents(TEXTS)
    assert_same_vectors(vectors, oracle.encode(TEXTS))


def test_a_batch_goes_on_through_crashes_and_computes_nothing_twice(server, oracle):
    texts = [f"{number}. {TEXTS[number % 3]}" for number in range(600)]
    resumed = server.metric("selfright_requests_resumed_total")
    with ThreadPoolExecutor() as pool:
        vectors = pool.submit(embed, server, texts)
        for left in (500, 400, 300, 200):
            wait_for(lambda left=left: 0 < server.status["load"]["waiting"] < left or vectors.done())
            server.kill_engine()
        assert_same_vectors(vectors.result()[::7], oracle.encode(texts[::7]))
    assert server.metric("selfright_requests_resumed_total") > resumed
    assert server.metric("selfright_recomputed_tokens_total") == 0
    server.wait_until_idle()


@pytest.mark.parametrize("kind", ["nan", "oom", "segfault"])
def test_a_passing_fault_is_not_seen_and_poison_fails_alone(server, oracle, kind):
    faults = server.metric("selfright_engine_faults_total", kind=kind)
    server.inject(kind)
    assert_same_vectors(embed(server, TEXTS), oracle.encode(TEXTS))
    assert server.metric("selfright_engine_faults_total", kind=kind) == faults + 1

    server.inject(kind, seed=13)
    with ThreadPoolExecutor() as pool:
        with server.frozen():
            poison = pool.submit(server.post, ROUTE, {"input": [kind, "poison"], "seed": 13})
            mates = [pool.submit(embed, server, text) for text in TEXTS[:3]]
            wait_for(lambda: server.status["engines"][0]["num_requests"] == 4)
        assert poison.result().json()["error"]["code"] == "request_quarantined"
        assert_same_vectors([mate.result()[0] for mate in mates], oracle.encode(TEXTS[:3]))
    server.disarm()


def test_a_passing_fault_in_the_only_step_of_poison_does_not_let_it_through(server):
    server.inject("canary")
    server.inject("nan", seed=14)
    refused = server.post(ROUTE, {"input": "Both strike in this step", "seed": 14})
    server.disarm()
    assert refused.json()["error"]["code"] == "request_quarantined"


def test_the_canary_blames_a_damaged_engine_and_not_the_request(server):
    faults = server.metric("selfright_engine_faults_total", kind="canary")
    server.inject("canary")
    embed(server, "It strikes in this step")
    server.inject("nan")
    server.inject("nan")
    assert np.isfinite(embed(server, "Two NaNs would convict this on a healthy engine")).all()
    assert server.metric("selfright_engine_faults_total", kind="canary") == faults + 1


def test_a_decoder_pools_over_several_steps_and_ranks(tmp_path):
    oracle = build_embedder(tmp_path, "mistral", ALL_MODES, projections)
    flags = ["--max-num-batched-tokens", 24, "--tensor-parallel-size", 2, "--enable-fault-injection"]
    with Server(tmp_path, *EXACT, "--max-num-seqs", 8, *flags) as server:
        for kind in ("oom", "nan", "abort"):
            server.inject(kind)
            assert_same_vectors(embed(server, TEXTS[::-1]), oracle.encode(TEXTS[::-1]))
        assert server.status["totals"]["faults"] == 3


def test_a_chat_model_embeds_by_its_last_token_with_the_prefix_cache():
    texts = [LONG_TEXT + text for text in TEXTS[:3]]
    expected = SentenceTransformer(str(checkpoint("qwen3")), device="cpu")
    expected[0].modality_config.pop("message", None)  # it would apply the chat template
    with Server(checkpoint("qwen3"), *EXACT, "--convert", "embed") as server:
        assert_same_vectors(embed(server, texts), expected.encode(texts, normalize_embeddings=True))
        assert server.metric("vllm:prefix_cache_hits_total") > 0
