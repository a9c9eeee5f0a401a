"""The gateway's side of the launcher: start it, have it fork, and replace it when it dies."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import psutil
import structlog

from ...contract.errors import StartupError
from ...contract.frames import AsyncChannel
from ...contract.launching import Fork, FromLauncher, Prepare, Prepared, Progress, Reap, Role
from ...contract.messages import CannotStart
from ...contract.model import ModelCard
from ...contract.settings import Settings
from . import lifeline
from .child import Child, describe_exit
from .forkserver import forks
from .held_files import HeldFiles
from .program import Program
from .secrets import child_environment, hub_token, without_secrets

_FIRST_LOAD_TIMEOUT_S = 12 * 3600  # it may download hundreds of gigabytes
_FIRST_LOAD_ATTEMPTS = 3
_RELOAD_MARGIN = 10  # a later load may take this many times as long as the first
_SHORTEST_RELOAD_TIMEOUT_S = 300
_EXIT_TIMEOUT_S = 10
_FILE_POLL_S = 2

log = structlog.get_logger()


class LauncherError(Exception):
    """No process could be made: the launcher died or stopped answering, or the model's files changed."""


class _KilledWhileLoading(LauncherError):
    pass


class Launcher:
    card: ModelCard  # once it has started

    def __init__(
        self, program: Program, settings: Settings, roles: tuple[Role, ...], draft_revision: str | None = None
    ) -> None:
        """`program` calls `forkserver.main`, and must be able to prepare each of the `roles`."""
        self.program = program
        self.settings = settings  # with a hub model pinned to its commit, once it has started
        self._roles = roles
        self._draft_revision = draft_revision
        self._files: HeldFiles | None = None
        self._watching: asyncio.Task[None] | None = None
        self._process: _Process | None = None
        self._loading: asyncio.Task[_Process] | None = None
        self._children: set[Child] = set()
        self._load_timeout_s: float = _FIRST_LOAD_TIMEOUT_S
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        return self._process.child.pid if self._process and self._process.is_alive else None

    async def start(self) -> ModelCard:
        lifeline.adopt_orphans()
        for attempts_left in reversed(range(_FIRST_LOAD_ATTEMPTS)):
            try:
                await self._ready()
                break
            except LauncherError as error:
                if not (attempts_left and isinstance(error, _KilledWhileLoading)):
                    raise StartupError(str(error)) from error
                log.error("launcher lost", cause=str(error))
        return self.card

    async def fork(self, role: Role, incoming: Any) -> Child:
        """Raises LauncherError if not even a new launcher can."""
        try:
            return await self._fork(role, incoming)
        except LauncherError:
            return await self._fork(role, incoming)

    async def check_files(self, *, in_weights: bool = True) -> None:
        """Raises LauncherError if a process that reads the model now would get another one."""
        if self._files and (path := await asyncio.to_thread(self._files.find_change, in_weights=in_weights)):
            raise LauncherError(
                f"The model's files changed: {path} is no longer what this server loaded. "
                "Restart the server to serve the files as they are now"
            )

    async def close(self) -> None:
        """End every process. Children go first, while their parent is there to reap them."""
        self._is_closed = True
        for task in filter(None, (self._loading, self._watching)):
            task.cancel()
        for group in (set(self._children), {self._process.child} if self._process else set()):
            for child in group:
                child.kill()
            await asyncio.gather(*(child.wait(_EXIT_TIMEOUT_S) for child in group))
        if self._files:
            self._files.close()

    async def _fork(self, role: Role, incoming: Any) -> Child:
        process = await self._ready()
        if forks(self.settings):
            return await process.fork(role, incoming, self._adopt)
        await self.check_files(in_weights=role == "engine")
        child = await process.fork(role, incoming, self._adopt)
        child.channel.send(await self._later_order(child, (role,)))
        return child

    async def _later_order(self, loader: Child, roles: tuple[Role, ...]) -> Prepare:
        """Has `loader` read the files that the first launcher read. Kills it if that cannot be arranged."""
        assert self._files is not None
        try:
            settings, links = await asyncio.to_thread(self._files.link, without_secrets(self.settings))
        except BaseException as error:
            loader.kill()
            loader.channel.close()
            if isinstance(error, OSError):
                raise LauncherError(f"no temporary folder could be made ({error})") from error
            raise
        loader.exit.add_done_callback(lambda _: links.cleanup())  # in case it dies while it loads
        return Prepare(settings, roles, links=links.name)

    def _adopt(self, child: Child) -> None:
        self._children.add(child)
        child.exit.add_done_callback(lambda _: self._children.discard(child))

    async def _ready(self) -> "_Process":
        if self._is_closed:
            raise LauncherError("the server is stopping")
        return await asyncio.shield(self._load_if_needed())

    def _load_if_needed(self) -> "asyncio.Task[_Process]":
        if self._loading is None or (self._loading.done() and self.pid is None):
            self._loading = asyncio.create_task(self._load())
            # A load that nobody waits for may fail unseen: the next fork tries again.
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._loading

    async def _load(self) -> "_Process":
        began_at = time.monotonic()
        await self.check_files()
        process = self._process = await _Process.spawn(self.program, self.settings)
        try:
            await (self._load_again(process) if self._files else self._load_first(process))
        except BaseException:
            process.kill()
            raise
        timeout_s = max(_SHORTEST_RELOAD_TIMEOUT_S, _RELOAD_MARGIN * (time.monotonic() - began_at))
        self._load_timeout_s = min(self._load_timeout_s, timeout_s)
        process.child.exit.add_done_callback(self._replace)
        return process

    async def _load_first(self, process: "_Process") -> None:
        settings = msgspec.structs.replace(without_secrets(self.settings), hf_token=hub_token(self.settings))
        card = await process.prepare(
            Prepare(settings, self._roles, self._draft_revision), self._load_timeout_s
        )
        try:
            self._files = await asyncio.to_thread(HeldFiles, card.files)
        except OSError as error:
            raise LauncherError(
                f"The model's files changed while they were loaded ({error}); start again."
            ) from error
        await self.check_files()
        self.card = card
        self.settings = msgspec.structs.replace(self.settings, revision=card.commit or settings.revision)
        self._watching = asyncio.create_task(_report_replaced_files(self._files))

    async def _load_again(self, process: "_Process") -> None:
        try:
            await process.prepare(await self._later_order(process.child, self._roles), self._load_timeout_s)
        except LauncherError:
            await self.check_files()  # a write during the load is the likelier cause, so report that
            raise
        await self.check_files()

    def _replace(self, exit_task: "asyncio.Task[int]") -> None:
        """Load a new launcher at once, so that the next restart need not wait for it."""
        if not self._is_closed and not exit_task.cancelled():
            log.error("launcher lost", cause=describe_exit(exit_task.result()))
            self._load_if_needed()


async def _report_replaced_files(files: HeldFiles) -> None:
    """Whoever replaces a file may expect the server to pick it up, so say that it does not."""
    reported: list[str] = []
    while True:
        await asyncio.sleep(_FILE_POLL_S)
        paths = await asyncio.to_thread(files.replaced_on_disk)
        if paths and paths != reported:
            log.warning(
                "model files changed", files=paths, advice="restart the server to serve the new files"
            )
        reported = paths


class _Process:
    """One launcher process. Its replies come in the order of the requests."""

    def __init__(self, child: Child, fd_socket: socket.socket, timeout_s: float) -> None:
        self.child = child
        self.is_alive = True
        self._fd_socket = fd_socket
        self._timeout_s = timeout_s
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, program: Program, settings: Settings) -> "_Process":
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
            exit_code = await self.child.wait(_EXIT_TIMEOUT_S)
            how = "stopped answering" if exit_code is None else describe_exit(exit_code)
            message = f"The process that loads the model {how}"
            if exit_code == -signal.SIGKILL:
                raise _KilledWhileLoading(f"{message}; check that there is memory for the model.") from error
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
