"""Servers on a GPU: every family, the cache's size, two ranks, and faults that really break the context."""

import pytest
import torch

from support.checkpoints import TEXT_MODELS, VISION_MODELS, checkpoint
from support.half_precision import assert_close_to_transformers, bodies
from support.replies import chat, disturbed, outcome_of
from support.server import SMOL_LM, Server

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

FLAGS = ["--device", "cuda", "--generation-config", "vllm"]
SMALL_CACHE = ["--kv-cache-memory-bytes", "256MiB"]


def assert_serves(name, *flags):
    model = checkpoint(name)
    with Server(model, *FLAGS, "--dtype", "float16", "--max-num-seqs", 8, *flags) as server:
        for body in bodies(has_images=name in VISION_MODELS):
            assert_close_to_transformers(model, body, server.answer(body), "float16")
        has_graphs = "--enforce-eager" not in flags and torch.cuda.get_device_capability() >= (8, 0)
        assert server.status["engines"][0]["device"].endswith("CUDA graphs") == has_graphs, server.lines
        assert server.restarts == 0


@pytest.mark.parametrize("name", TEXT_MODELS + VISION_MODELS)
def test_every_family(name):
    assert_serves(name)


def test_without_graphs():
    assert_serves("mllama", "--enforce-eager")


def test_with_a_draft():
    assert_serves("mllama", "--speculative-model", checkpoint("mllama-draft"))


def test_on_two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    assert_serves("mllama", "-tp", 2)


def test_the_server_keeps_to_its_share_of_the_card():
    free_before, card_bytes = torch.cuda.mem_get_info()
    with Server(SMOL_LM, *FLAGS, "--gpu-memory-utilization", 0.3) as server:
        server.answer({"prompt": "boat " * 4000, "n": 8, "max_tokens": 8, "top_p": 0.9, "logprobs": 1})
        taken = free_before - torch.cuda.mem_get_info()[0]
    assert 0.3 * card_bytes - 2 * 2**30 < taken <= 0.3 * card_bytes


@pytest.mark.parametrize("kind", ["illegal_address", "device_assert"])
def test_streams_outlive_a_real_fault(kind):
    """In float32, where the replay must give the very same text."""
    flags = [*FLAGS, *SMALL_CACHE, "--dtype", "float32", "--enable-fault-injection"]
    streams = [chat("Why do boats float?", seed=seed, max_tokens=600, ignore_eos=True) for seed in range(3)]
    with Server(checkpoint("llama"), *flags) as server:
        undisturbed = [outcome_of(server.answer(body)) for body in streams]
        assert disturbed(server, streams, lambda: server.inject(kind)) == undisturbed
        assert server.metric("selfright_engine_faults_total", kind=kind) == server.restarts == 1


def test_a_new_engine_captures_its_graphs_and_matches_the_canary():
    with Server(SMOL_LM, *FLAGS, *SMALL_CACHE, "--enable-fault-injection") as server:
        before = server.status["engines"][0]["device"]
        body = chat("Why do boats float?", max_tokens=2000, ignore_eos=True)
        (outcome,) = disturbed(server, [body], lambda: server.inject("illegal_address"))
        assert outcome.completion_tokens == 2000
        assert (server.restarts, server.status["engines"][0]["device"]) == (1, before)
