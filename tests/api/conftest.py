"""The servers that these tests share. Each starts when it is first needed."""

import pytest

from support.checkpoints import checkpoint
from support.conformance import ConformingServer
from support.engines import IS_VLLM
from support.scripted import build_scripted


def serve(name, *flags, **options):
    with ConformingServer(checkpoint(name), "--dtype", "float32", *flags, **options) as server:
        server.folder = checkpoint(name)
        yield server


@pytest.fixture(scope="session")
def llama():
    """Byte-level, with no BOS. Its context is 16,384 tokens, but its cache holds 8,192."""
    cache = [] if IS_VLLM else ["--kv-cache-memory-bytes", 8192 * 384]  # vLLM would refuse so small a cache
    yield from serve("llama", "--served-model-name", "boat", "org/boat", *cache)


@pytest.fixture(scope="session")
def mistral():
    """SentencePiece, and a template that knows no tools and insists that turns alternate."""
    flags = ["--api-key", "first-secret", "second-secret", "--allowed-origins", "https://app.example"]
    yield from serve("mistral", *flags, "--enable-fault-injection", key="first-secret")


@pytest.fixture(scope="session")
def qwen3():
    """It may think, and it has sampling defaults."""
    yield from serve("qwen3")


@pytest.fixture(scope="session")
def mllama():
    """Its image token is one past its last logit."""
    flags = ["--limit-mm-per-prompt", "image=2", "--allowed-media-domains", "127.0.0.1"]
    yield from serve("mllama", "--seed", 1234, *flags, env={"no_proxy": "127.0.0.1"})


@pytest.fixture(scope="session")
def llava_next():
    """A photo costs more than one step holds, and its logits are wider than its tokenizer."""
    yield from serve("llava_next", "--max-num-batched-tokens", 2048)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """It thinks, says a few words and calls two tools, whatever it is asked."""
    with ConformingServer(build_scripted(tmp_path_factory.mktemp("scripted"))) as server:
        yield server
