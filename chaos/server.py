"""The server under test, as it looks from outside: a port, a log and a tree of processes."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from .history import Census, Remains

Found = TypeVar("Found")

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.02, 0.1
_ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=30)
_DESCRIPTORS_PER_CHILD = 3  # its channel, its output and its lifeline


class RunAborted(Exception):
    """The run cannot go on."""


class ServerUnderTest:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, scratch: Path
    ) -> None:
        self.url = ""
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._log = log
        self._scratch = scratch
        self._started_at = time.monotonic()
        self._command, self._environment = command, {**environment, "TMPDIR": str(scratch)}
        self.num_deaths = 0
        self.is_restarting = False
        log.write_bytes(b"")
        self.gateway = self._start()
        self._processes: set[psutil.Process] = set()
        self._shared_memory: set[str] = set()

    def now(self) -> float:
        return round(time.monotonic() - self._started_at, 3)

    async def until(self, look: Callable[[], Awaitable[Found | None]], what: str, timeout_s: float) -> Found:
        began_at = self.now()
        while not (found := await look()):
            if self.gateway.poll() is not None:
                raise RunAborted(
                    f"the server exited with status {self.gateway.returncode}: {self._exit_reason()}"
                )
            if (waited_s := self.now() - began_at) > timeout_s:
                raise RunAborted(f"waited {timeout_s:g} s for {what}")
            await asyncio.sleep(min(max(_SHORTEST_POLL_S, waited_s / 4), _LONGEST_POLL_S))
        return found

    async def find_url(self) -> str:
        """Empty until the latest gateway has opened its port."""
        urls = [str(record["url"]) for record in self._records() if record["event"] == "listening"]
        if len(urls) <= self.num_deaths:
            return ""
        self.url, self.is_restarting = urls[-1], False
        return self.url

    def kill_and_restart(self) -> None:
        self.note_processes()
        self.num_deaths, self.is_restarting = self.num_deaths + 1, True
        self.gateway.kill()
        self.gateway.wait()
        self.gateway = self._start()

    def count_logged(self, event: str) -> int:
        return sum(record["event"] == event for record in self._records())

    async def status(self) -> dict[str, Any]:
        """Empty if there is no answer."""
        _, body = await self.ask("GET", "/status")
        return msgspec.json.decode(body or "{}", type=dict[str, Any])

    async def metrics(self) -> dict[str, float]:
        _, body = await self.ask("GET", "/metrics")
        lines = "\n".join(line for line in body.splitlines() if "_bucket{" not in line)
        return {
            _series(sample.name, sample.labels): sample.value
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
        }

    async def ask(self, method: str, route: str, body: object = None) -> tuple[int, str]:
        try:
            async with self.http.request(
                method, self.url + route, json=body, timeout=_ANSWER_TIMEOUT
            ) as response:
                return response.status, await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return 0, ""

    def own(self, pid: int | None) -> psutil.Process | None:
        """The server's child with this pid, if any. Under Ray a pid may belong to another machine."""
        return next((process for process in self._descendants() if process.pid == pid), None)

    def note_processes(self) -> None:
        """Remember the processes and their shared memory, to see later that all of it has gone."""
        self._processes = {process for process in self._processes if process.is_running()} | set(
            self._descendants()
        )
        for process in self._processes:
            with contextlib.suppress(OSError):
                mapped = Path(f"/proc/{process.pid}/maps").read_text().split()
                self._shared_memory.update(word for word in mapped if word.startswith("/dev/shm/"))

    async def census(self) -> Census:
        status, metrics = await self.status(), await self.metrics()
        engine_pids = [pid for engine in status["engines"] for pid in engine["pids"]] + standby_pids(status)
        known = {status["launcher_pid"], *status["guard_pids"], *engine_pids}
        present = {process.pid for process in self._descendants()}
        # A connection may close between the two counts, so one reading could be off by one.
        num_descriptors = statistics.median_low(self._count_descriptors() for _ in range(3))
        return Census(
            num_descriptors=num_descriptors - _DESCRIPTORS_PER_CHILD * len(present & known),
            stray_processes=sorted(present - known),
            metrics=metrics,
        )

    async def remains(self, timeout_s: float) -> Remains:
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            await asyncio.to_thread(self.gateway.wait, timeout_s)
        files = [*map(str, self._scratch.glob("selfright-*")), *filter(os.path.exists, self._shared_memory)]
        return Remains(
            self.gateway.returncode, [each.pid for each in self._processes if each.is_running()], files
        )

    async def close(self) -> None:
        await self.http.close()
        if self.gateway.poll() is None:
            self.gateway.kill()
            self.gateway.wait()

    def _start(self) -> psutil.Popen:
        with self._log.open("ab") as file:
            return psutil.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=self._environment,
                start_new_session=True,
            )

    @property
    def _port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def _count_descriptors(self) -> int:
        """The gateway's, but for its callers' connections."""
        ports = [each.laddr[1] for each in self.gateway.net_connections("tcp") if each.laddr]
        return self.gateway.num_fds() - ports.count(self._port)

    def _descendants(self) -> list[psutil.Process]:
        try:
            return self.gateway.children(recursive=True)
        except psutil.Error:
            return []

    def _records(self) -> list[dict[str, Any]]:
        lines = self._log.read_text(errors="replace").split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def _exit_reason(self) -> str:
        reasons = [record["reason"] for record in self._records() if record["event"] == "cannot serve"]
        return str(reasons[-1]) if reasons else f"see {self._log}"


def standby_pids(status: dict[str, Any]) -> list[int]:
    return [pid for engine in status["engines"] if engine["standby"] for pid in engine["standby"]["pids"]]


def has_standbys_ready(status: dict[str, Any]) -> bool:
    """Also true of a server that keeps none."""
    return all(engine["standby"]["state"] == "ready" for engine in status["engines"] if engine["standby"])


def _series(name: str, labels: dict[str, str]) -> str:
    """Such as `selfright_engine_faults_total/hang`."""
    return "/".join([name, *(value for label, value in labels.items() if label != "model_name")])
