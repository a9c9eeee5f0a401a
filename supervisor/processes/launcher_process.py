"""One launcher process as the gateway holds it, and its replacement when it dies."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import structlog

from ...contract.frames import AsyncChannel
from ...contract.launching import Fork, FromLauncher, Prepare, Prepared, Progress, Reap, Role
from ...contract.messages import CannotStart
from ...contract.model import ModelCard
from ...contract.settings import Settings
from .child import Child, describe_exit
from .program import Program
from .secrets import child_environment

EXIT_TIMEOUT_S = 10
_FIRST_LOAD_TIMEOUT_S = 12 * 3600  # it may download hundreds of gigabytes
_RELOAD_MARGIN = 10  # a later load may take this many times as long as the first
_SHORTEST_RELOAD_TIMEOUT_S = 300

log = structlog.get_logger()


class LauncherError(Exception):
    """No process could be made: the launcher died or stopped answering, or the model's files changed."""


class KilledWhileLoading(LauncherError):
    pass


class KeptLauncher:
    """Keeps one launcher loaded. `load` prepares each new process, within the seconds that it is given."""

    def __init__(
        self,
        program: Program,
        settings: Settings,
        load: Callable[["LauncherProcess", float], Awaitable[None]],
    ) -> None:
        self.process: LauncherProcess | None = None
        self._program = program
        self._settings = settings
        self._load = load
        self._loading: asyncio.Task[LauncherProcess] | None = None
        self._load_timeout_s: float = _FIRST_LOAD_TIMEOUT_S
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        return self.process.child.pid if self.process and self.process.is_alive else None

    async def ready(self) -> "LauncherProcess":
        if self._is_closed:
            raise LauncherError("the server is stopping")
        return await asyncio.shield(self._start_if_needed())

    def stop_replacing(self) -> None:
        self._is_closed = True
        if self._loading:
            self._loading.cancel()

    def _start_if_needed(self) -> "asyncio.Task[LauncherProcess]":
        if self._loading is None or (self._loading.done() and self.pid is None):
            self._loading = asyncio.create_task(self._start())
            # A load that nobody waits for may fail unseen: the next fork tries again.
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._loading

    async def _start(self) -> "LauncherProcess":
        began_at = time.monotonic()
        process = self.process = await LauncherProcess.spawn(self._program, self._settings)
        try:
            await self._load(process, self._load_timeout_s)
        except BaseException:
            process.kill()
            raise
        timeout_s = max(_SHORTEST_RELOAD_TIMEOUT_S, _RELOAD_MARGIN * (time.monotonic() - began_at))
        self._load_timeout_s = min(self._load_timeout_s, timeout_s)
        process.child.exit.add_done_callback(self._replace)
        return process

    def _replace(self, exit_task: "asyncio.Task[int]") -> None:
        """Load a new launcher at once, so that the next restart need not wait for it."""
        if not self._is_closed and not exit_task.cancelled():
            log.error("launcher lost", cause=describe_exit(exit_task.result()))
            self._start_if_needed()


class LauncherProcess:
    """One launcher process. Its replies come in the order of the requests."""

    def __init__(self, child: Child, fd_socket: socket.socket, timeout_s: float) -> None:
        self.child = child
        self.is_alive = True
        self._fd_socket = fd_socket
        self._timeout_s = timeout_s
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, program: Program, settings: Settings) -> "LauncherProcess":
        with _Descriptors.made() as ends:
            control, their_control = ends.sockets()
            fd_socket, their_fd_socket = ends.sockets()
            our_lifeline, their_lifeline = ends.pipe(we_read=False)
            # On a terminal, its download and load bars are shown as they are.
            output, their_output = (None, 2) if sys.stderr.isatty() else ends.pipe(we_read=True)
            fds = [their_control, their_fd_socket, their_lifeline]
            popen = program.start(fds, their_output, child_environment(settings))

        async def poll() -> int | None:
            return popen.poll()

        channel = await AsyncChannel.open(control, FromLauncher)
        return cls(
            Child("launcher", popen.pid, channel, our_lifeline, output, poll),
            fd_socket,
            max(10, settings.hang_timeout),
        )

    def kill(self) -> None:
        self.is_alive = False
        self.child.kill()

    async def prepare(self, order: Prepare, timeout_s: float) -> ModelCard:
        try:
            reply: Prepared | CannotStart = await self._ask(order, timeout_s)
        except LauncherError as error:
            exit_code = await self.child.wait(EXIT_TIMEOUT_S)
            how = "stopped answering" if exit_code is None else describe_exit(exit_code)
            message = f"The process that loads the model {how}"
            if exit_code == -signal.SIGKILL:
                raise KilledWhileLoading(f"{message}; check that there is memory for the model.") from error
            raise LauncherError(f"{message}.") from error
        if isinstance(reply, CannotStart):
            raise LauncherError(reply.message)
        return reply.card

    async def fork(self, role: Role, incoming: Any, adopt: Callable[[Child], None]) -> Child:
        with _Descriptors.made() as ends:
            ours, theirs = ends.sockets()
            our_lifeline, their_lifeline = ends.pipe(we_read=False)
            output, their_output = ends.pipe(we_read=True)
            try:
                socket.send_fds(self._fd_socket, [b"."], [theirs, their_lifeline, their_output])
            except OSError:
                self.kill()
                raise
            pid = (await self._ask(Fork(role), self._timeout_s)).pid
        child = Child(
            role, pid, await AsyncChannel.open(ours, incoming), our_lifeline, output, lambda: self._reap(pid)
        )
        adopt(child)
        return child

    async def _reap(self, pid: int) -> int | None:
        if self.is_alive:
            try:
                exit_code: int | None = (await self._ask(Reap(pid), self._timeout_s)).exit_code
            except LauncherError:
                return None
            return exit_code
        try:
            found, status = os.waitpid(pid, os.WNOHANG)  # noqa: ASYNC222
        except ChildProcessError:  # not yet adopted, or on a system without subreapers
            return None if psutil.pid_exists(pid) else -signal.SIGKILL
        return os.waitstatus_to_exitcode(status) if found else None

    async def _ask(self, message: object, timeout_s: float) -> Any:
        if not self.is_alive:
            raise LauncherError("the launcher has died")
        reply = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        self.child.channel.send(message)
        await asyncio.wait([reply], timeout=timeout_s)
        if not reply.done() or reply.result() is None:
            self.kill()
            raise LauncherError("the launcher did not answer")
        return reply.result()

    async def _read(self) -> None:
        try:
            while True:
                message = await self.child.channel.receive()
                if isinstance(message, Progress):
                    log.info(message.stage)
                else:
                    self._replies.popleft().set_result(message)
        except EOFError:
            self.kill()
            self.child.channel.close()
            self._fd_socket.close()
            while self._replies:
                self._replies.popleft().set_result(None)


class _Descriptors:
    """The descriptors between us and a new child: each method gives ours, then the child's."""

    def __init__(self) -> None:
        self._ours = ExitStack()
        self._theirs = ExitStack()

    @classmethod
    @contextmanager
    def made(cls) -> Iterator["_Descriptors"]:
        """Closes the child's ends afterwards, and ours too if no child came of it."""
        ends = cls()
        try:
            with ends._ours, ends._theirs:
                yield ends
                ends._ours.pop_all()
        except OSError as error:
            raise LauncherError(f"no process could be made ({error})") from error

    def sockets(self) -> tuple[socket.socket, int]:
        ours, theirs = socket.socketpair()
        return self._ours.enter_context(ours), self._theirs.enter_context(theirs).fileno()

    def pipe(self, *, we_read: bool) -> tuple[int, int]:
        ours, theirs = os.pipe()[:: 1 if we_read else -1]
        self._ours.callback(os.close, ours)
        self._theirs.callback(os.close, theirs)
        return ours, theirs
