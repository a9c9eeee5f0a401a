"""Small random-weight checkpoints of the real transformers classes, built on first use and kept on disk."""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from support.engines import IS_VLLM

TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3")
GENERAL_MODELS = ("gpt_oss",)  # text models that only the general backbone runs
VISION_MODELS = ("idefics3", "llava", "llava_next", "mllama", "qwen2_5_vl", "qwen3_vl")
# Their language models run on the general backbone.
GENERAL_VISION_MODELS = ("gemma3", "gemma4", "gemma4-moe", "gemma4_unified", "qwen3_5", "qwen3_5_moe")


def checkpoint(name: str) -> Path:
    """The folder of a model in the lists above, "llama-draft", "mllama-draft", "qwen3_5_text" or "bloom".

    Read only.
    """
    if IS_VLLM and name.startswith(("mllama", "llava")):
        pytest.skip("vLLM has no Llama 3.2 Vision, and its CPU build lacks torchvision for LLaVA")
    folder = _cache() / name
    if folder.exists():
        return folder
    with open(_cache() / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            from support.builders.models import build  # imports torch, which a cache hit is spared

            unfinished = Path(tempfile.mkdtemp(dir=_cache()))
            build(name, unfinished)
            unfinished.rename(folder)
    return folder


def copy_in_bfloat16(name: str, folder: Path) -> Path:
    """That checkpoint with its weights rounded to bfloat16, in which most models are published."""
    from safetensors.torch import load_file, save_file  # imports torch

    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    weights, config = folder / "model.safetensors", folder / "config.json"
    rounded = {key: tensor.bfloat16() for key, tensor in load_file(weights).items()}
    save_file(rounded, weights, metadata={"format": "pt"})
    config.write_text(config.read_text().replace('"dtype": "float32"', '"dtype": "bfloat16"'))
    return folder


@functools.cache
def _cache() -> Path:
    builders = Path(__file__).with_name("builders")
    digest = hashlib.sha256(version("transformers").encode())
    for source in sorted([*builders.glob("*.py"), *builders.glob("templates/*")]):
        digest.update(source.read_bytes())
    digest.update(b"vllm" * IS_VLLM)
    cache = Path(tempfile.gettempdir(), f"selfright-checkpoints-{os.getuid()}", digest.hexdigest()[:12])
    cache.mkdir(parents=True, exist_ok=True)
    return cache
