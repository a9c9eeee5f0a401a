"""Runs `selfright chaos`, which must pass."""

import os
import subprocess

from selfright.chaos.history import History
from support.server import SELFRIGHT


def chaos(folder, model, seed, duration_s, *flags, env=None):
    command = [SELFRIGHT, "chaos", model, "--seed", seed, "--duration", duration_s, "--out", folder, *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    result = subprocess.run(
        [*map(str, command), "--patience", "120"], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PASS" in result.stdout
    return History.load(folder / "history.json")


def num_faults(history):
    return sum(count for name, count in history.after.metrics.items() if "engine_faults_total" in name)
