"""`selfright chaos`: break a server of our own under load, and check that it keeps its promises."""

import argparse
import asyncio
import json
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import uvloop

from ..chaos import timeline
from ..chaos.checkers import Results, analyze
from ..chaos.history import History
from ..chaos.run import Run, RunOptions
from ..chaos.server import ServerUnderTest
from ..contract.errors import StartupError
from ..contract.settings import Settings
from .settings.flags import FIELDS, flag_of
from .settings.sources import read_settings

_EXIT_CODES = {"pass": 0, "fail": 1, "unknown": 3}
_SHOWN_FINDINGS = 5
_LOGGED_PROGRESS_S = 10
_FIXED = {
    "host": "127.0.0.1",
    "port": 0,
    "api_key": (),
    "ssl_certfile": None,
    "ssl_keyfile": None,
    "enable_fault_injection": True,
    "state_dir": None,
}


def run(namespace: argparse.Namespace) -> int:
    if namespace.history:
        history = History.load(Path(namespace.history))
        history.max_pause_s = namespace.max_pause or history.max_pause_s
        return _report(analyze(history))
    settings = _settings(namespace)
    seed = secrets.randbelow(10**6) if settings.seed is None else settings.seed
    folder = Path(namespace.out or f"chaos-{seed}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"{folder} cannot be made ({error.strerror}); pass another --out.") from None
    print(f"Seed {seed}: {namespace.duration:g} s of faults against {settings.model}", flush=True)
    history = History(model=settings.model, seed=seed, max_pause_s=namespace.max_pause or 0.0)
    options = RunOptions(
        namespace.duration,
        namespace.users,
        namespace.patience,
        namespace.rounds,
        namespace.gateway_kills,
        keeps_pages=settings.keeps_pages and settings.kept_pages_memory_bytes is None,
    )
    values = msgspec.structs.asdict(settings)
    changed = {name: value for name, value in values.items() if value != FIELDS[name].default}
    with tempfile.TemporaryDirectory() as scratch:
        changed["state_dir"] = str(Path(scratch, "state"))
        config = Path(scratch, "settings.json")
        config.write_text(json.dumps(changed, ensure_ascii=False), encoding="utf-8")
        try:
            uvloop.run(_perform(config, history, options, folder / "server.log"))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
    history.save(folder / "history.json")
    results = analyze(History.load(folder / "history.json"))
    (folder / "timeline.html").write_text(timeline.render(history, results), encoding="utf-8")
    print(f"\nThe timeline, the history and the server's log are in {folder}")
    return _report(results)


def _settings(namespace: argparse.Namespace) -> Settings:
    if given := [name for name in _FIXED if name in namespace]:
        raise StartupError(
            "The run starts its own server on a free loopback port, with its own state; "
            f"drop {flag_of(given[0])}."
        )
    settings, notices = read_settings(vars(namespace), os.environ)
    for notice in notices:
        print(notice, file=sys.stderr)
    # With the default hang timeout, waiting for hangs would take up most of a run.
    # A busy machine may need more than the default shutdown timeout to drain.
    timeouts = {"hang_timeout": 1.0, "shutdown_timeout": namespace.patience}
    defaults = {name: seconds for name, seconds in timeouts.items() if name not in namespace}
    return msgspec.structs.replace(settings, **_FIXED, **defaults)


async def _perform(config: Path, history: History, options: RunOptions, log: Path) -> None:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SELFRIGHT_") and name != "VLLM_API_KEY"
    }
    command = [sys.executable, "-P", "-m", f"{__package__}.main", "serve", "--config", str(config)]
    # The server is in another process group and misses our signals, so catch them and stop it first.
    task = asyncio.current_task()
    assert task is not None
    for ending in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
    server = ServerUnderTest(command, environment, log, scratch=config.parent)
    try:
        await Run(server, history, options, _progress()).perform()
    finally:
        await server.close()


def _progress() -> Callable[[str], None]:
    began_at = shown_at = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown_at
        line = f"{time.monotonic() - began_at:5.0f} s  {text}"
        if sys.stdout.isatty():
            print(f"\r\x1b[K{line}", end="", flush=True)
        elif time.monotonic() - shown_at >= _LOGGED_PROGRESS_S:
            shown_at = time.monotonic()
            print(line, flush=True)

    return show


def _report(results: Results) -> int:
    for promise, findings in results.findings.items():
        print(f"  {'BROKEN' if findings else 'kept  '}  {promise}")
        for finding in findings[:_SHOWN_FINDINGS]:
            print(f"            {finding}")
    print(f"{results.outcome.upper()}: {results.summary}")
    if results.outcome == "unknown":
        print("No fault met a running request, so nothing is proved; give a longer --duration.")
    return _EXIT_CODES[results.outcome]
