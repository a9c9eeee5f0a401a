"""The guard workers. One that crashes or hangs costs only the request that it was checking."""

import asyncio
import contextlib

import structlog

from ..contract.checks import Answered, Attempting, Check, Checked, FromGuard, NeedsImages, ToGuard
from ..contract.errors import Code, Problem, Refusal
from ..contract.resources import usable_cores
from ..supervisor.child import Child
from ..supervisor.launcher import Launcher, LauncherError
from ..supervisor.watchdog import sample_activity

_FIRST_ATTEMPT = Attempting("checking the request", Code.INVALID_VALUE, None, 60)
_PATIENCE_S = 0.05  # most checks take a millisecond, and a warm worker is worth a short wait
_RETRY_FORK_S = 1.0
_DEATHS_TO_REFUSE = 3  # one may be a kill from outside
_LIGHT_BYTES = 2**16
_WORKERS_FOR_LIGHT_TASKS = 4

log = structlog.get_logger()

Answer = Checked | Answered | NeedsImages


class _WorkerLost(Exception):
    def __init__(self, attempt: Attempting) -> None:
        self.attempt = attempt


class GuardPool:
    def __init__(self, launcher: Launcher) -> None:
        num_heavy = min(max(2, usable_cores() // 2), 12)
        self._launcher = launcher
        self._max_workers = num_heavy + _WORKERS_FOR_LIGHT_TASKS
        self._turns = asyncio.Semaphore(self._max_workers)
        self._heavy_turns = asyncio.Semaphore(num_heavy)  # so that text never waits behind images
        self._workers: set[Child] = set()
        self._idle: asyncio.LifoQueue[Child] = asyncio.LifoQueue()  # the last used has the warmest caches
        self._forking: asyncio.Task[None] | None = None

    @property
    def pids(self) -> list[int]:
        return sorted(worker.pid for worker in self._workers if not worker.exit.done())

    async def start(self) -> None:
        """Two, so that one can die while the launcher is being replaced."""
        for _ in range(2):
            await self._fork()

    def close(self) -> None:
        if self._forking:
            self._forking.cancel()
        for worker in list(self._workers):
            self._dismiss(worker)

    async def ask(self, task: ToGuard) -> Answer:
        """Raises Refusal. The caller bounds the wait for a worker."""
        is_heavy = isinstance(task, Check) and (len(task.body) > _LIGHT_BYTES or bool(task.fetched))
        async with self._heavy_turns if is_heavy else contextlib.nullcontext(), self._turns:
            for _ in range(_DEATHS_TO_REFUSE):
                try:
                    answer = await self._ask_once(task)
                except _WorkerLost as lost:
                    attempt = lost.attempt
                    continue
                if isinstance(answer, Problem):
                    raise Refusal.of(answer)
                return answer
        raise _refusal(attempt, "crashed the process that tried it")

    async def _ask_once(self, task: ToGuard) -> Answer | Problem:
        worker = await self._borrow()
        attempt, is_reusable = _FIRST_ATTEMPT, False
        try:
            worker.channel.send(task)
            while True:
                async with asyncio.timeout(attempt.timeout_s):
                    message: FromGuard = await worker.channel.receive()
                if not isinstance(message, Attempting):
                    is_reusable = True
                    return message
                attempt = message
        except (EOFError, TimeoutError) as error:
            is_late = isinstance(error, TimeoutError) and not sample_activity([worker.pid]).is_stopped
            log.warning("guard worker lost", pid=worker.pid, activity=attempt.activity, timed_out=is_late)
            if is_late:
                raise _refusal(attempt, f"took more than {attempt.timeout_s:g} s") from None
            raise _WorkerLost(attempt) from None
        finally:
            if is_reusable:
                self._idle.put_nowait(worker)
            else:
                self._dismiss(worker)

    async def _borrow(self) -> Child:
        while True:
            try:
                async with asyncio.timeout(_PATIENCE_S if self._workers else 0.001):
                    worker = await self._idle.get()
            except TimeoutError:
                self._grow()
                continue
            if not worker.channel.is_at_end:
                return worker
            self._dismiss(worker)

    def _grow(self) -> None:
        # In a task of its own, so that a caller who hangs up cannot leave a fork half done.
        if len(self._workers) < self._max_workers and (self._forking is None or self._forking.done()):
            self._forking = asyncio.create_task(self._fork())

    async def _fork(self) -> None:
        try:
            worker = await self._launcher.fork("guard", FromGuard)
        except LauncherError as error:
            log.error("guard worker did not start", cause=str(error))
            await asyncio.sleep(_RETRY_FORK_S)
            return
        self._workers.add(worker)
        self._idle.put_nowait(worker)

    def _dismiss(self, worker: Child) -> None:
        self._workers.discard(worker)
        worker.kill()
        worker.channel.close()


def _refusal(attempt: Attempting, outcome: str) -> Refusal:
    message = (
        f"{attempt.activity.capitalize()} {outcome}. Send a simpler or smaller {attempt.param or 'request'}."
    )
    return Refusal(attempt.code, message, attempt.param)
