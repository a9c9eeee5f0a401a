"""Runs `selfright chaos`, which must pass."""

from selfright.chaos.history import History
from support.commands import run
from support.engines import engine_flags


def chaos(folder, model, seed, duration_s, *flags, env=None, num_gateway_kills=0):
    plan = ["--seed", seed, "--duration", duration_s, "--patience", 120, "--gateway-kills", num_gateway_kills]
    result = run("chaos", model, *plan, "--out", folder, *engine_flags(), *flags, env=env, timeout=None)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PASS" in result.stdout
    return History.load(folder / "history.json")


def num_faults(history):
    return sum(count for name, count in history.after.metrics.items() if "engine_faults_total" in name)
