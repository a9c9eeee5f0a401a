"""Which engine the tests' servers run: the native one, or with TEST_ENGINE=vllm the vLLM of VLLM_PYTHON."""

import os

IS_VLLM = os.environ.get("TEST_ENGINE") == "vllm"
VLLM_PYTHON = os.environ.get("VLLM_PYTHON")


def engine_flags():
    """A test's own flags follow these, and win. Each start fills the cache with zeros, so it is small."""
    if not IS_VLLM:
        return []
    python = ["--engine-python", VLLM_PYTHON] if VLLM_PYTHON else []
    cache = ["--kv-cache-memory-bytes", "128MiB", "--block-size", "32"]
    return ["--engine", "vllm", *python, "--enforce-eager", *cache]
