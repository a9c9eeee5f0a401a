"""Real vLLM reads its own flags."""

from support.commands import run
from support.engines import VLLM_PYTHON
from support.gemma3 import build_gemma3


def test_check_has_vllm_read_its_flags_without_the_weights(tmp_path):
    (build_gemma3(tmp_path) / "model.safetensors").unlink()
    assert "--engine vllm" in run("check", tmp_path, "-q", "fp8").stderr
    command = ("check", tmp_path, "--engine", "vllm", "--engine-python", VLLM_PYTHON, "--enforce-eager")
    too_long = run(*command, "--max-model-len", "2048")
    assert (too_long.returncode, "max_position_embeddings=1024" in too_long.stderr) == (1, True), (
        too_long.stderr
    )
    lengthened = ("--hf-overrides.text_config.max_position_embeddings", "2048")
    accepted = run(*command, "--max-model-len", "2048", *lengthened, env={"SELFRIGHT_KV_CACHE_DTYPE": "auto"})
    assert (accepted.returncode, "text and images on vLLM" in accepted.stdout) == (0, True), accepted.stderr
