"""Whole servers in half precision, two of them on the paths that a GPU takes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support.checkpoints import checkpoint
from support.half_precision import assert_close_to_transformers, bodies
from support.server import Server


def assert_serves(server, model, dtype):
    requests = bodies(has_images=True)
    with ThreadPoolExecutor(len(requests)) as pool:
        for body, reply in zip(requests, pool.map(server.answer, requests), strict=True):
            assert_close_to_transformers(model, body, reply, dtype)


def test_bfloat16():
    model = checkpoint("qwen3_vl")
    with Server(model, "--device", "cpu", "--dtype", "bfloat16") as server:
        assert_serves(server, model, "bfloat16")
        assert server.status["engines"][0]["exact"] is True


@pytest.fixture
def as_on_cuda(tmp_path):
    return partial(pytest.importorskip("support.pretend_gpu").launcher_environment, tmp_path)


def test_graphs_with_two_ranks_a_draft_and_a_restart(as_on_cuda):
    model = checkpoint("mllama")
    flags = ["--device", "cpu", "--dtype", "float16", "-tp", 2, "--max-num-seqs", 4]
    flags += ["--speculative-model", checkpoint("mllama-draft"), "--num-speculative-tokens", 2]
    with Server(model, *flags, env=as_on_cuda("quick")) as server:
        assert_serves(server, model, "float16")
        server.kill_engine(rank=1)
        assert_serves(server, model, "float16")
        assert server.restarts == 1
        assert server.status["engines"][0]["device"] == "cpu, float16, quick, CUDA graphs"


def test_the_triton_kernels_serve_text_and_images_with_two_ranks_and_a_draft(as_on_cuda):
    model = checkpoint("mllama-draft")
    flags = ["--device", "cpu", "--dtype", "float16", "-tp", 2, "--enforce-eager", "--hang-timeout", 200]
    flags += ["--speculative-model", model, "--num-speculative-tokens", 1]
    body = bodies(has_images=True)[2]
    with Server(model, *flags, env=as_on_cuda("flash-attn", "triton")) as server:
        assert any("flash-attn attention failed" in record["line"] for record in server.logged("output"))
        assert_close_to_transformers(model, body, server.answer(body), "float16")
        assert server.status["engines"][0]["device"] == "cpu, float16, triton"
        assert server.restarts == 0
