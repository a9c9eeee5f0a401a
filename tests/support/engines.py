"""Which engine the tests' servers run: the native one, or with TEST_ENGINE=vllm the vLLM of VLLM_PYTHON."""

import os

IS_VLLM = os.environ.get("TEST_ENGINE") == "vllm"
VLLM_PYTHON = os.environ.get("VLLM_PYTHON")
_PYTHON_FLAGS = ["--engine-python", VLLM_PYTHON] if VLLM_PYTHON else []
_VLLM_FLAG = "--block-size=32"


def engine_flags():
    """A test's own flags follow these, and win. Each start fills the cache with zeros, so it is small."""
    if not IS_VLLM:
        return []
    cache = ["--kv-cache-memory-bytes", "128MiB", _VLLM_FLAG]
    return ["--engine", "vllm", *_PYTHON_FLAGS, "--enforce-eager", "--dtype", "float32", *cache]


def replay_flags():
    """`selfright replay` does not take these from an incident file, since they can load code."""
    return [*_PYTHON_FLAGS, f"--engine-args={_VLLM_FLAG}"] if IS_VLLM else []
