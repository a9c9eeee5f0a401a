"""Real vLLM reads its own flags."""

import shutil

from support.checkpoints import checkpoint
from support.commands import run
from support.engines import engine_flags


def test_check_has_vllm_read_its_flags_without_the_weights(tmp_path):
    model = shutil.copytree(
        checkpoint("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    command = ("check", model, *engine_flags(), "--max-model-len", "20000")
    refused = run(*command, env={"SELFRIGHT_HF_OVERRIDES": '{"max_position_embeddings": 19999}'})
    assert refused.returncode == 1
    assert "max_position_embeddings=19999" in refused.stderr.splitlines()[-1]
    accepted = run(*command, "--hf-overrides.max_position_embeddings", "20000")
    assert (accepted.returncode, "accepts these flags" in accepted.stdout) == (0, True), accepted.stderr
