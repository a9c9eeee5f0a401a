"""The gateway's side of the launcher: start it, have it fork, and keep it on the same model files.

An engine that lives in another Python environment has a second launcher there, which the first one names.
"""

import asyncio
from typing import Any

import msgspec
import structlog

from ...contract.errors import StartupError
from ...contract.launching import Prepare, Role
from ...contract.model import ModelCard
from ...contract.settings import Settings
from . import lifeline
from .child import Child
from .forkserver import forks
from .held_files import HeldFiles
from .launcher_process import EXIT_TIMEOUT_S, KeptLauncher, KilledWhileLoading, LauncherProcess
from .launcher_process import LauncherError as LauncherError
from .program import Program
from .secrets import hub_token, without_secrets

_FIRST_LOAD_ATTEMPTS = 3
_FILE_POLL_S = 2

log = structlog.get_logger()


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
        self._own = KeptLauncher(program, settings, self._load)
        self._delegate: KeptLauncher | None = None
        self._reader_of_paths: LauncherProcess | None = None  # the delegate, unless it reads the held files
        self._children: set[Child] = set()

    @property
    def pid(self) -> int | None:
        return self._own.pid

    async def start(self) -> ModelCard:
        lifeline.adopt_orphans()
        await _start(self._own)
        if delegate := self.card.delegate:
            program = Program(delegate.module, delegate.python)
            self._delegate = KeptLauncher(program, self.settings, self._load_delegate)
            await _start(self._delegate)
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

    async def are_files_replaced(self) -> bool:
        assert self._files is not None
        return bool(await asyncio.to_thread(self._files.replaced_on_disk))

    async def close(self) -> None:
        """End every process. Children go first, while their parent is there to reap them."""
        launchers = [each for each in (self._own, self._delegate) if each]
        for launcher in launchers:
            launcher.stop_replacing()
        if self._watching:
            self._watching.cancel()
        for group in (set(self._children), {each.process.child for each in launchers if each.process}):
            for child in group:
                child.kill()
            await asyncio.gather(*(child.wait(EXIT_TIMEOUT_S) for child in group))
        if self._files:
            self._files.close()

    async def _fork(self, role: Role, incoming: Any) -> Child:
        delegate = self._delegate if role == "engine" else None
        if delegate and self._reader_of_paths and await self.are_files_replaced():
            # Its engines would load other weights. Its successor reads the held files.
            self._reader_of_paths.kill()
        process = await (delegate or self._own).ready()
        if forks(self.settings):
            return await process.fork(role, incoming, self._adopt)
        await self.check_files(in_weights=role == "engine")
        child = await process.fork(role, incoming, self._adopt)
        order = self._delegate_order(child) if delegate else self._later_order(child, (role,))
        child.channel.send(await order)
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

    async def _delegate_order(self, loader: Child) -> Prepare:
        """It gets the real paths while they hold the same files, since its compile cache is keyed by them."""
        assert self.card.delegate is not None
        if await self.are_files_replaced():
            return msgspec.structs.replace(await self._later_order(loader, ("engine",)), card=self.card)
        settings = msgspec.structs.replace(without_secrets(self.settings), **self.card.delegate.local_paths)
        return Prepare(settings, ("engine",), card=self.card)

    def _adopt(self, child: Child) -> None:
        self._children.add(child)
        child.exit.add_done_callback(lambda _: self._children.discard(child))

    async def _load(self, process: LauncherProcess, timeout_s: float) -> None:
        await self.check_files()
        await (self._load_again if self._files else self._load_first)(process, timeout_s)

    async def _load_first(self, process: LauncherProcess, timeout_s: float) -> None:
        settings = msgspec.structs.replace(without_secrets(self.settings), hf_token=hub_token(self.settings))
        card = await process.prepare(Prepare(settings, self._roles, self._draft_revision), timeout_s)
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

    async def _load_again(self, process: LauncherProcess, timeout_s: float) -> None:
        try:
            await process.prepare(await self._later_order(process.child, self._roles), timeout_s)
        except LauncherError:
            await self.check_files()  # a write during the load is the likelier cause, so report that
            raise
        await self.check_files()

    async def _load_delegate(self, process: LauncherProcess, timeout_s: float) -> None:
        order = await self._delegate_order(process.child)
        self._reader_of_paths = None if order.links else process
        await process.prepare(order, timeout_s)


async def _start(launcher: KeptLauncher) -> None:
    for attempts_left in reversed(range(_FIRST_LOAD_ATTEMPTS)):
        try:
            await launcher.ready()
            return
        except LauncherError as error:
            if not (attempts_left and isinstance(error, KilledWhileLoading)):
                raise StartupError(str(error)) from error
            log.error("launcher lost", cause=str(error))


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
