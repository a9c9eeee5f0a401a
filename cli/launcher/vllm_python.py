"""Finds the Python of vLLM's environment, and checks the version of vLLM in it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ...contract.errors import StartupError
from ...contract.settings import Settings

TESTED_VERSION = "0.32"
_PROBE_TIMEOUT_S = 60
# Importing vLLM takes many seconds, so this runs only its version file.
_PROBE = """
import importlib.util, os, runpy, sys
spec = importlib.util.find_spec("vllm")
file = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), "_version.py")
print(sys.version_info >= (3, 11), runpy.run_path(file)["__version__"] if file else "")
"""


def find_vllm_python(settings: Settings) -> str:
    if sys.platform != "linux":
        raise StartupError("--engine vllm runs only on Linux; drop the flag to use the native engine.")
    python = (
        shutil.which(os.path.expanduser(settings.engine_python)) if settings.engine_python else _on_path()
    )
    if python is None:
        raise StartupError(
            f"--engine-python {settings.engine_python} is no program; give the Python of vLLM's environment."
        )
    install = f"`pip install 'vllm=={TESTED_VERSION}.*'`"
    try:
        probe = subprocess.run([python, "-I", "-c", _PROBE], capture_output=True, timeout=_PROBE_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"{python} does not run ({error}); give --engine-python another.") from error
    is_recent, _, version = probe.stdout.decode(errors="replace").strip().partition(" ")
    if not version:
        raise StartupError(f"{python} has no vLLM; run {install} there, or give --engine-python another.")
    if not version.startswith(f"{TESTED_VERSION}."):
        raise StartupError(
            f"{python} has vLLM {version}, and Selfright is tested only with {TESTED_VERSION}; "
            f"run {install} in an environment of its own, and pass its Python as --engine-python."
        )
    if is_recent != "True":
        raise StartupError(f"{python} is older than Python 3.11; install vLLM under a newer one.")
    return os.path.abspath(python)  # not resolved, since a virtual environment is known by its link


def _on_path() -> str:
    script = shutil.which("vllm")
    if script is None:
        raise StartupError(
            f"--engine vllm found no `vllm` on the path; run `pip install 'vllm=={TESTED_VERSION}.*'` in an "
            "environment of its own, and pass its Python as --engine-python."
        )
    with open(script, "rb") as file:
        interpreter = Path(os.fsdecode(file.readline().removeprefix(b"#!").strip()))
    # Where a path is long or relocatable, the script begins with a shell's line instead.
    return str(
        interpreter
        if interpreter.name.startswith("python") and interpreter.is_file()
        else Path(script).resolve().with_name("python")
    )
