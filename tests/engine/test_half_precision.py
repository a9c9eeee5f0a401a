"""Whole servers in half precision, one of them on the paths that a GPU takes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import pretend_gpu
from support.checkpoints import checkpoint
from support.half_precision import assert_close_to_transformers, bodies
from support.server import Server

PRETEND_IN_LAUNCHER = """
import sys

if "selfright.cli.launcher.main" in sys.orig_argv:
    import pretend_gpu

    pretend_gpu.install_in_launcher()
"""


def assert_serves(server, model, dtype):
    requests = bodies(has_images=True)
    with ThreadPoolExecutor(len(requests)) as pool:
        for body, reply in zip(requests, pool.map(server.answer, requests), strict=True):
            assert_close_to_transformers(model, body, reply, dtype)


def test_bfloat16():
    model = checkpoint("qwen3_vl")
    with Server(model, "--device", "cpu", "--dtype", "bfloat16") as server:
        assert_serves(server, model, "bfloat16")
        # Most of a tiny model's matrices are too small for oneDNN.
        assert "torch" in server.status["engines"][0]["matrix_kernel"].split(", ")


def test_kernels_and_graphs_with_two_ranks_a_draft_and_a_restart(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRETEND_IN_LAUNCHER)
    (tmp_path / "pretend_gpu.py").symlink_to(Path(pretend_gpu.__file__))
    model = checkpoint("mllama")
    flags = ["--device", "cpu", "--dtype", "float16", "-tp", 2, "--max-num-seqs", 4]
    flags += ["--speculative-model", checkpoint("mllama-draft"), "--num-speculative-tokens", 2]
    with Server(model, *flags, env={"PYTHONPATH": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}) as server:
        assert any("flash-attn attention failed" in record["line"] for record in server.logged("output"))
        assert_serves(server, model, "float16")
        server.kill_engine(rank=1)
        assert_serves(server, model, "float16")
        assert server.restarts == 1
        assert server.status["engines"][0]["device"] == "cpu, float16, torch varlen, CUDA graphs"
