"""Checks Selfright on this machine's GPU, with no network, and writes a report."""

import argparse
import json
import os
import platform
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from .parts import PARTS, Part, Result, Runner
from .report import EXIT_CODES, Report

KIT = Path(__file__).resolve().parents[1]

_USUAL_MINUTES = 10
_REHEARSAL_MINUTES = 60
_INSTALL_LIMIT_S = 90
_CLEAN_UP_S = 25  # kept back from the whole run's time
_DROPPED = (  # variables that begin so
    "SELFRIGHT_",
    "VLLM_",
    "PYTEST_",
    "PYTHONPATH",
    "PYTHONDONTWRITEBYTECODE",
    "TEST_ENGINE",
    "TRITON_INTERPRET",  # the kernels would pass without having run on the card
)


def main() -> int:
    options, began_at = _parse_arguments(), time.monotonic()
    manifest = json.loads((KIT / "manifest.json").read_text())
    _check_platform(manifest)
    scale = options.minutes / _USUAL_MINUTES
    parts = [each._replace(limit_s=each.limit_s * scale) for each in PARTS if each.name in options.only]
    results = {each.name: Result(each.name) for each in PARTS}
    for name in results.keys() - options.only:
        results[name].detail = "--only left it out."
    report = Report(manifest["source"], options.rehearse, results)

    def note(result: Result) -> None:
        """The report is written after every part, in case the whole run is killed."""
        report.results[result.name], report.seconds = result, time.monotonic() - began_at
        report.save(options.out)
        print(f"{report.seconds:4.0f} s  {result.name}: {result.status}. {result.detail}", flush=True)

    options.out.mkdir(parents=True, exist_ok=True)
    report.save(options.out)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as name:
        (logs := Path(name, "logs")).mkdir()
        env = _environment(Path(name), logs, is_rehearsal=options.rehearse)
        runner = Runner(_make_python(Path(name, "venv")), KIT, logs, env, stop)
        try:
            if _install(runner, _INSTALL_LIMIT_S * scale):
                deadline = began_at + 60 * options.minutes - _CLEAN_UP_S
                for result in run_all(parts, runner.run_part, deadline, options.jobs):
                    note(result)
            else:
                note(Result("install", "failed", "The wheels did not install. See install.log in logs.zip."))
        finally:
            shutil.make_archive(str(options.out / "logs"), "zip", logs)
    print(f"\n{report.markdown()}\nThe report and the logs are in {options.out}")
    return EXIT_CODES[report.verdict]


def run_all(
    parts: list[Part], run: Callable[[Part, float], Result], deadline: float, num_jobs: int
) -> Iterator[Result]:
    """Parts share the card, but never use up the time of those that need it alone."""
    alone = [part for part in parts if part.runs_alone]
    shared_deadline = deadline - sum(part.limit_s for part in alone)
    with ThreadPoolExecutor(num_jobs) as pool:
        futures = [pool.submit(run, part, shared_deadline) for part in parts if not part.runs_alone]
        yield from (future.result() for future in as_completed(futures))
    for part in alone:
        yield run(part, deadline)


def _parse_arguments() -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="python3 gpu-kit", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the parts to run")
    parser.add_argument("--minutes", type=int, help="the whole run's limit; the parts' limits scale with it")
    parser.add_argument(
        "--jobs", type=int, help="parts at a time (default: half the cores; all, to rehearse)"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, to try the kit itself")
    options = parser.parse_args()
    if options.minutes is None:
        options.minutes = _REHEARSAL_MINUTES if options.rehearse else _USUAL_MINUTES
    if options.jobs is None:
        options.jobs = max(1, len(os.sched_getaffinity(0)) // (1 if options.rehearse else 2))
    if min(options.minutes, options.jobs) < 1:
        parser.error("--minutes and --jobs must be at least 1")
    return options


def _check_platform(manifest: dict[str, str]) -> None:
    here = sysconfig.get_python_version(), platform.machine()
    if here != (manifest["python"], manifest["machine"]):
        raise SystemExit(
            f"This kit is for Python {manifest['python']} on {manifest['machine']}, and this is Python "
            f"{here[0]} on {here[1]}. Make another with: "
            f"make gpu-kit ARGS='--python {here[0]} --machine {here[1]}'"
        )


def _environment(scratch: Path, logs: Path, *, is_rehearsal: bool) -> dict[str, str]:
    """All that the run writes goes into `scratch`, and no setting of another server's applies to it."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)} | {
        "TMPDIR": str(scratch),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),  # or every process might compile torch anew
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "HF_HOME": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "127.0.0.1",
        "PYTHONUNBUFFERED": "1",
        "GPU_KIT_LOGS": str(logs),
        "GPU_KIT_REHEARSAL": "1" if is_rehearsal else "",
    }


def _make_python(folder: Path) -> Path:
    """A new environment for the kit's wheels, with this Python's packages behind its own."""
    venv.create(folder, symlinks=True)
    # `system_site_packages` would miss them if this Python is itself a virtual environment's.
    inherited = [path for path in [site.getusersitepackages(), *site.getsitepackages()] if path in sys.path]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    packages = sysconfig.get_path("purelib", "venv", vars={"base": str(folder)})
    Path(packages, "machine.pth").write_text("".join(lines))
    return folder / "bin" / "python"


def _install(runner: Runner, limit_s: float) -> bool:
    arguments = [
        "pip",
        "--isolated",
        "install",
        "--no-index",
        "--no-deps",
        "--ignore-installed",
        "--no-compile",
    ]
    return runner.run_module("install", [*arguments, *map(str, KIT.glob("wheels/*.whl"))], limit_s, {}) == 0
