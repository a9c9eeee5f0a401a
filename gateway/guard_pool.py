"""The guard workers. One that crashes or hangs costs only the request that it was checking."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import structlog

from ..contract.checks import Answered, Attempting, Check, Checked, FromGuard, NeedsImages, ToGuard
from ..contract.errors import Code, Problem, Refusal, StartupError
from ..contract.resources import usable_cores
from ..supervisor.child import Child
from ..supervisor.launcher import Launcher, LauncherError
from ..supervisor.lifecycle import RESTART_BUDGET
from ..supervisor.watchdog import sample_activity

_FIRST_ATTEMPT = Attempting("checking the request", Code.INVALID_VALUE, None, 60)
_PATIENCE_S = 0.05  # most checks take a millisecond, and a warm worker is worth a short wait
_TICK_S = 0.25
_FEWEST_WORKERS = 2  # so that one can die while the launcher is being replaced
_ABANDONED_CHECK_S = 0.25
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
        self._wants_more = asyncio.Event()
        self._reclaiming: set[asyncio.Task[None]] = set()
        self._staffed_at = time.monotonic()
        self.has_started = asyncio.Event()

    @property
    def pids(self) -> list[int]:
        return sorted(worker.pid for worker in self._workers if not worker.exit.done())

    @property
    def outage_s(self) -> float:
        """For how long there has been no worker."""
        return 0.0 if self.pids else time.monotonic() - self._staffed_at

    async def run(self) -> None:
        """Keep the pool staffed until cancelled. Raises StartupError if it stays empty."""
        num_failures = 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    _TICK_S if len(self.pids) >= _FEWEST_WORKERS or num_failures else 0
                ):
                    await self._wants_more.wait()
            if self.pids:
                self._staffed_at, num_failures = time.monotonic(), 0
            if not self._needs_worker():
                self.has_started.set()
                continue
            try:
                await self._fork()
            except LauncherError as error:
                log.error("guard worker did not start", cause=str(error))
                if (num_failures := num_failures + 1) >= RESTART_BUDGET:
                    raise StartupError(f"No guard worker starts any more: {error}") from error
                await asyncio.sleep(_TICK_S)
            self._wants_more.clear()

    def close(self) -> None:
        for task in self._reclaiming:
            task.cancel()
        for worker in list(self._workers):
            self._dismiss(worker)

    async def ask(self, task: ToGuard, weigh: Callable[[int], None] = lambda num_bytes: None) -> Answer:
        """Raises Refusal, as `weigh` may for the answer's size. The caller bounds the wait for a worker."""
        is_heavy = isinstance(task, Check) and (len(task.body) > _LIGHT_BYTES or bool(task.fetched))
        async with self._heavy_turns if is_heavy else contextlib.nullcontext(), self._turns:
            for _ in range(_DEATHS_TO_REFUSE):
                try:
                    answer = await self._ask_once(task, weigh)
                except _WorkerLost as lost:
                    attempt = lost.attempt
                    continue
                if isinstance(answer, Problem):
                    raise Refusal.of(answer)
                return answer
        raise _refusal(attempt, "crashed the process that tried it")

    async def _ask_once(self, task: ToGuard, weigh: Callable[[int], None]) -> Answer | Problem:
        worker = await self._borrow()
        attempt = _FIRST_ATTEMPT
        worker.channel.send(task)
        try:
            while True:
                async with asyncio.timeout(attempt.timeout_s):
                    message: FromGuard = await worker.channel.receive(weigh)
                if not isinstance(message, Attempting):
                    self._idle.put_nowait(worker)
                    return message
                attempt = message
        except (EOFError, TimeoutError) as error:
            is_late = isinstance(error, TimeoutError) and not sample_activity([worker.pid]).is_stopped
            log.warning("guard worker lost", pid=worker.pid, activity=attempt.activity, timed_out=is_late)
            self._dismiss(worker)
            if is_late:
                raise _refusal(attempt, f"took more than {attempt.timeout_s:g} s") from None
            raise _WorkerLost(attempt) from None
        except Refusal:
            self._dismiss(worker)  # its answer is too large to read
            raise
        except asyncio.CancelledError:
            self._reclaiming.add(reclaiming := asyncio.create_task(self._reclaim(worker)))
            reclaiming.add_done_callback(self._reclaiming.discard)
            raise

    async def _reclaim(self, worker: Child) -> None:
        """Its caller has hung up. A short check costs less to finish than a new worker would."""
        try:
            async with asyncio.timeout(_ABANDONED_CHECK_S):
                while isinstance(await worker.channel.receive(), Attempting):
                    pass
            self._idle.put_nowait(worker)
        except (EOFError, TimeoutError):
            self._dismiss(worker)

    async def _borrow(self) -> Child:
        while True:
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    worker = await self._idle.get()
            except TimeoutError:
                self._wants_more.set()
                continue
            if not worker.channel.is_at_end:
                return worker
            self._dismiss(worker)

    def _needs_worker(self) -> bool:
        is_wanted, count = self._wants_more.is_set(), len(self.pids)
        self._wants_more.clear()
        return count < (self._max_workers if is_wanted else _FEWEST_WORKERS)

    async def _fork(self) -> None:
        worker = await self._launcher.fork("guard", FromGuard)
        worker.exit.add_done_callback(lambda _: self._dismiss(worker))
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
