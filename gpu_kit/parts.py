"""A part is one pytest process with a time limit of its own."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .recorder import RECORD_VARIABLE

_GRACE_S = 5  # for a chaos run to stop its server
_POLL_S = 0.05
_ATTENTION = "attention_is_right or start_up or sinks or stale_split"


class Part(NamedTuple):
    name: str
    tests: str  # as pytest takes them
    limit_s: float
    runs_alone: bool = False  # after the others, since it measures the card
    keywords: str = ""  # for pytest's -k


# They start in this order, so those that may have to wait for a free job are short ones.
PARTS = (
    Part("machine", "tests/gpu/test_machine.py", 90),
    Part("chaos", "tests/gpu/test_chaos.py", 300),
    Part("vision", "tests/gpu/test_serving.py::test_vision_family", 300),
    Part("text", "tests/gpu/test_serving.py::test_text_family", 300),
    Part("options", "tests/gpu/test_serving.py::test_option", 300),
    Part("faults", "tests/gpu/test_faults.py", 300),
    # In two halves, since most of their time goes to compiling on one core.
    Part("attention", "tests/gpu/test_kernels.py", 300, keywords=_ATTENTION),
    Part("kernels", "tests/gpu/test_kernels.py", 300, keywords=f"not ({_ATTENTION})"),
    Part("embeddings", "tests/gpu/test_embeddings.py", 300),
    Part("sampler", "tests/gpu/test_sampler.py", 90),
    Part("speed", "tests/gpu/test_speed.py", 240, runs_alone=True),
)


@dataclass
class Check:
    name: str
    status: str  # passed, failed, skipped or not run
    detail: str = ""
    figures: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    name: str
    status: str = "not run"  # or passed, partly run, failed or timed out
    detail: str = "The run ended before this part did."
    seconds: float = 0
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Runner:
    python: Path
    cwd: Path
    logs: Path
    env: dict[str, str]
    stop: threading.Event  # ends whatever runs, as if its time were up

    def run_part(self, part: Part, deadline: float) -> Result:
        """It ends at its own limit, or at `deadline` on the monotonic clock if that is sooner."""
        began_at = time.monotonic()
        if self.stop.is_set():
            return Result(part.name)
        if (limit_s := min(part.limit_s, deadline - began_at)) <= 0:
            return Result(part.name, detail="No time was left. Give more with --minutes.")
        record = self.logs / f"{part.name}.jsonl"
        record.write_text("")
        arguments = ["pytest", part.tests, "-k", part.keywords, "-v", "--capture=no", "--timeout=0"]
        arguments += ["-p", "pytest_timeout", "-p", "gpu_kit.recorder", "-p", "no:cacheprovider"]
        # The machine's own pytest plugins have nothing to do with these tests, and could break them.
        env = {RECORD_VARIABLE: str(record), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        exit_code = self.run_module(part.name, arguments, limit_s, env)
        seconds = time.monotonic() - began_at
        # A check's last event stands.
        checks = list({event["name"]: Check(**event) for event in _events(record)}.values())
        return Result(part.name, *_judge(exit_code, checks, seconds), seconds, checks)

    def run_module(self, name: str, arguments: list[str], limit_s: float, env: dict[str, str]) -> int | None:
        """The exit code, or None if the time ran out. No process of its group is left."""
        with (self.logs / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [self.python, "-m", *arguments],
                cwd=self.cwd,
                env=self.env | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        deadline = time.monotonic() + limit_s
        while process.poll() is None and time.monotonic() < deadline and not self.stop.wait(_POLL_S):
            pass
        exit_code = process.returncode
        _end_group(process)
        return exit_code


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _GRACE_S
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            process.poll()
            os.killpg(process.pid, 0)  # raises once the group is empty
            time.sleep(_POLL_S)
        os.killpg(process.pid, signal.SIGKILL)


def _events(record: Path) -> list[dict[str, Any]]:
    # What follows the last newline is empty, or was cut short by the kill.
    return [json.loads(line) for line in record.read_text(encoding="utf-8").split("\n")[:-1]]


def _judge(exit_code: int | None, checks: list[Check], seconds: float) -> tuple[str, str]:
    statuses = {check.status for check in checks}
    if exit_code is None:
        return "timed out", f"It was stopped after {seconds:.0f} s."
    if exit_code or statuses & {"failed", "not run"}:
        return "failed", f"pytest ended with status {exit_code}."
    if "passed" not in statuses:
        return "not run", "All its checks were skipped."
    return ("partly run", "Some checks were skipped.") if "skipped" in statuses else ("passed", "")
