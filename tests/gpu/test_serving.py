"""Every family, served on the card in half precision, answers as transformers does in float32."""

import pytest
import torch

from support.card import IS_REHEARSAL, SHARING_FLAGS, has_fast_path, serving
from support.checkpoints import GENERAL_MODELS, TEXT_MODELS, VISION_MODELS, checkpoint
from support.half_precision import assert_close_to_transformers, bodies

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

INTERPRETED = "qwen3"  # the interpreter is slow, so a rehearsal serves one family in it


def assert_serves(name, *flags, dtype="float16", env=None):
    """Returns what the engine runs on."""
    model = checkpoint(name)
    with serving(
        model, *SHARING_FLAGS, "--generation-config", "vllm", "--dtype", dtype, *flags, env=env
    ) as server:
        for body in bodies(has_images=name in VISION_MODELS)[: 1 if env else None]:
            assert_close_to_transformers(model, body, server.answer(body), dtype)
        device = server.status["engines"][0]["device"]
        has_kernels = env is not None or has_fast_path()
        is_eager = "--enforce-eager" in flags or name in GENERAL_MODELS
        assert device.endswith("CUDA graphs") == (has_kernels and not is_eager), device
        assert not (has_kernels and "sdpa" in device), device
        assert server.restarts == 0
    return device


@pytest.mark.parametrize("name", TEXT_MODELS + GENERAL_MODELS)
def test_text_family(name, record_property, tmp_path):
    flags, env = [], None
    if IS_REHEARSAL and name == INTERPRETED:
        from support.pretend_gpu import launcher_environment

        flags, env = ["--max-num-seqs", 1, "--hang-timeout", 200], launcher_environment(tmp_path)
    record_property(name, assert_serves(name, *flags, env=env))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_vision_family(name, record_property):
    record_property(name, assert_serves(name))


@pytest.mark.parametrize("option", ["bfloat16", "eager", "draft", "two cards"])
def test_option(option):
    if option == "bfloat16":
        if not (IS_REHEARSAL or torch.cuda.is_bf16_supported(including_emulation=False)):
            pytest.skip("needs an Ampere card or a newer one")
        assert_serves("qwen3_vl", dtype="bfloat16")
    elif option == "eager":
        if IS_REHEARSAL:
            pytest.skip("needs a card, since a CPU has no graphs to turn off")
        assert_serves("mllama", "--enforce-eager")
    elif option == "draft":
        assert_serves("mllama", "--speculative-model", checkpoint("mllama-draft"))
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    else:
        assert_serves("mllama", "-tp", 2)
