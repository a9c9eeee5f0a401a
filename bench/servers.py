"""Starts a server, watches what it uses, and stops it with all its children."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from .figures import BenchError

_STOP_TIMEOUT_S = 15
_MOST_SETTLING_WAITS, _SETTLING_WAIT_S = 30, 0.5


@dataclass(frozen=True, eq=False)
class Launch:
    """A command that takes --port, or the URL of a server that runs already. Trials may share one."""

    model: str
    command: tuple[str, ...] = ()
    url: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # what makes this server's replies full length
    is_log_unread: bool = False  # its standard error is then a pipe that fills up


@dataclass(frozen=True)
class Server:
    url: str
    http: aiohttp.ClientSession
    common_fields: dict[str, Any]
    process: psutil.Process | None  # None unless we started it
    start_s: float = 0.0  # from its command to its first healthy answer

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def memory_mb(self) -> float:
        """PSS splits a shared page among its users, so forked workers are not counted many times over."""
        num_bytes = 0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_full_info()
                num_bytes += getattr(memory, "pss", memory.uss)  # only Linux has PSS
        return num_bytes / 1e6

    async def settle(self) -> None:
        """Wait until it has ended the work that follows a start or a load, such as preparing a standby."""
        for _ in range(_MOST_SETTLING_WAITS):
            before_s = self._cpu_s()
            await asyncio.sleep(_SETTLING_WAIT_S)
            if self._cpu_s() - before_s < _SETTLING_WAIT_S / 10:
                return

    def _cpu_s(self) -> float:
        used_s = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                used_s += sum(process.cpu_times()[:2])
        return used_s

    async def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON answer to a GET, or to a POST if there is a body."""
        async with self.http.request("POST" if body else "GET", self.url + route, json=body) as response:
            if response.status != 200:
                raise BenchError(f"{route} answered {response.status}: {(await response.text())[:300]}")
            return await response.json()


@contextlib.asynccontextmanager
async def running(launch: Launch, log: Path, timeout_s: float) -> AsyncIterator[Server]:
    fields = {"model": launch.model, **launch.fields}
    api_key = os.environ.get("BENCH_API_KEY") if launch.url else None
    async with aiohttp.ClientSession(
        # Some servers close an idle connection after 5 s, and one reused at that moment fails its request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as http:
        if launch.url:
            yield Server(launch.url.rstrip("/").removesuffix("/v1"), http, fields, None)
            return
        port, started_s = _free_port(), time.perf_counter()
        child = _spawn([*launch.command, "--port", str(port)], log, launch.is_log_unread)
        try:
            server = Server(f"http://127.0.0.1:{port}", http, fields, psutil.Process(child.pid))
            async with asyncio.timeout(timeout_s):
                while not await _is_healthy(server):
                    if child.poll() is not None:
                        raise BenchError(f"the server exited with status {child.returncode}; see {log}")
                    await asyncio.sleep(0.25)
            yield replace(server, start_s=time.perf_counter() - started_s)
        finally:
            _stop(child)


async def _is_healthy(server: Server) -> bool:
    try:
        async with server.http.get(f"{server.url}/health") as response:
            return response.status == 200
    except aiohttp.ClientError:
        return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _spawn(command: list[str], log: Path, is_log_unread: bool) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        stderr = subprocess.PIPE if is_log_unread else file
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=stderr, start_new_session=True
        )


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_TIMEOUT_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait(_STOP_TIMEOUT_S)
    if child.stderr:
        child.stderr.close()
