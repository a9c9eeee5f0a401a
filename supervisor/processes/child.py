"""A child process as the gateway holds it: a channel, its last output, and a way to end it for certain."""

import asyncio
import contextlib
import math
import os
import re
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from ...contract.frames import AsyncChannel

_KEPT_LINES = 64  # a crash dump puts its cause first, so the whole stack under it has to fit
_MAX_LINE_BYTES = 400
_LONGEST_POLL_S = 0.25
# When memory runs out, the kernel should kill first what is cheapest to replace. Each number says how far
# a child's oom_score_adj lies from this process's own towards the highest.
_OOM_PREFERENCE = {"guard": 1.0, "engine": 0.5, "launcher": 0.25, "relay": 0.25}
_HIGHEST_OOM_SCORE_ADJ = 1000

log = structlog.get_logger()


class Child:
    def __init__(
        self,
        name: str,
        pid: int,
        channel: AsyncChannel,
        lifeline_fd: int,
        output_fd: int | None,
        poll: Callable[[], Awaitable[int | None]],
    ) -> None:
        """`poll` reaps the process and gives its exit code, or gives None while it lives."""
        self.name = name
        self.pid = pid
        self.channel = channel
        self.output: deque[str] = deque(maxlen=_KEPT_LINES)
        self.echoes_output = True
        self._lifeline_fd = lifeline_fd
        self._poll = poll
        self._is_ending = asyncio.Event()
        self.exit = asyncio.create_task(self._watch(output_fd))
        _raise_oom_score(pid, _OOM_PREFERENCE[name])

    def signal(self, number: int) -> None:
        # Its pid cannot have been reused: only `_watch` reaps it.
        if not self.exit.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        if not self.exit.done():
            self._kill_group()
        self._is_ending.set()

    async def wait(self, timeout_s: float) -> int | None:
        """The exit code, negative for a signal; None if the process outlasts the wait."""
        await asyncio.wait([self.exit], timeout=timeout_s)
        return self.exit.result() if self.exit.done() else None

    async def _watch(self, output_fd: int | None) -> int:
        try:
            await (self._is_ending.wait() if output_fd is None else self._read_output(output_fd))
            self._kill_group()
            pause_s = 0.001
            # Whoever needs this process gone bounds the wait, through `wait`.
            while (exit_code := await self._poll()) is None:
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_POLL_S)
            await self._reap_group()
            return exit_code
        finally:
            os.close(self._lifeline_fd)

    def _kill_group(self) -> None:
        """End what the process has started. Its group has its pid as a number, if it has made one yet."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def _reap_group(self) -> None:
        """This process adopts the orphans, which would otherwise stay as zombies."""
        with contextlib.suppress(ChildProcessError):
            while True:
                if not os.waitpid(-self.pid, os.WNOHANG)[0]:  # noqa: ASYNC222
                    await asyncio.sleep(_LONGEST_POLL_S / 10)

    async def _read_output(self, output_fd: int) -> None:
        """Returns when the process has closed its output, which it does by ending."""
        reader = asyncio.StreamReader()
        pipe = os.fdopen(output_fd, "rb", buffering=0)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        try:
            rest = b""
            while data := await reader.read(2**16):
                *lines, rest = re.split(b"[\r\n]", rest[:_MAX_LINE_BYTES] + data)
                for line in filter(bytes.strip, lines):
                    self.output.append(line[:_MAX_LINE_BYTES].decode(errors="replace"))
                    if self.echoes_output:
                        log.warning("output", process=self.name, pid=self.pid, line=self.output[-1])
        finally:
            transport.close()


def _raise_oom_score(pid: int, preference: float) -> None:
    with contextlib.suppress(OSError):  # not Linux, or the child has died already
        own = int(Path("/proc/self/oom_score_adj").read_text())
        score = own + math.ceil(preference * (_HIGHEST_OOM_SCORE_ADJ - own))
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-exit_code).name}"
    return f"was ended by signal {-exit_code}"
