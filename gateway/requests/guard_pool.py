"""The guard workers. One that crashes or hangs costs only the request that it was checking."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import psutil
import structlog

from ...contract.checks import (
    Answered,
    Attempting,
    Check,
    Checked,
    FromGuard,
    Idle,
    NeedsImages,
    NeedsItems,
    Permission,
    ToGuard,
)
from ...contract.errors import Code, Problem, Refusal, StartupError
from ...contract.faults import RESTART_BUDGET
from ...contract.resources import usable_cores
from ...supervisor.processes.child import Child
from ...supervisor.processes.launcher import Launcher, LauncherError
from ...supervisor.processes.watchdog import sample_activity
from .guard_watch import WorkerMonitor, WorkerStuck
from .lanes import CPU_LIMIT_S, Cost, LaneEntry, Lanes

_FIRST_ATTEMPT = Attempting("checking the request", Code.INVALID_VALUE, None, 60)
_WAIT_FOR_IDLE_S = 0.05  # most checks take a millisecond, and a warm worker is worth a short wait
_TICK_S = 0.25
_FEWEST_WORKERS = 2  # so that one can die while the launcher is being replaced
_ABANDONED_CHECK_S = 0.25
_DEATHS_TO_REFUSE = 3  # a single death may be a kill from outside
_PLAIN_BYTES = 2**20  # a larger task is certain to take a while
_MAX_GROWTH_BYTES = 256 * 2**20
_BRIEF_CHECK_S = 0.01  # too short to take much memory
_START_TIMEOUT_S = 300  # a spawned worker imports its libraries and loads the tokenizer

log = structlog.get_logger()

Answer = Checked | Answered | NeedsImages | NeedsItems


class _WorkerLost(Exception):
    def __init__(self, attempt: Attempting) -> None:
        self.attempt = attempt


class GuardPool:
    def __init__(self, launcher: Launcher) -> None:
        width = min(max(2, usable_cores() // 2), 12)
        self._launcher = launcher
        self._lanes = Lanes(width)
        self._max_workers = width * len(Cost)
        self._workers: dict[Child, int] = {}  # each with its resident bytes when it started
        self._idle: asyncio.LifoQueue[Child] = asyncio.LifoQueue()  # the last used has the warmest caches
        self._wants_more = asyncio.Event()
        self._reclaiming: set[asyncio.Task[None]] = set()
        self._had_worker_at = time.monotonic()
        self.has_started = asyncio.Event()

    @property
    def pids(self) -> list[int]:
        return sorted(worker.pid for worker in self._workers if not worker.exit.done())

    @property
    def outage_s(self) -> float:
        """For how long there has been no worker."""
        return 0.0 if self.pids else time.monotonic() - self._had_worker_at

    async def run(self) -> None:
        """Starts and replaces workers until cancelled. Raises StartupError if none will start."""
        num_failures = 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    _TICK_S if len(self.pids) >= _FEWEST_WORKERS or num_failures else 0
                ):
                    await self._wants_more.wait()
            self._inspect_idle()
            if self.pids:
                self._had_worker_at, num_failures = time.monotonic(), 0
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
            self._kill(worker)

    async def ask(self, task: ToGuard, on_size: Callable[[int], None] = lambda num_bytes: None) -> Answer:
        """Raises Refusal, as `on_size` may for the answer's size. The caller bounds the wait for a worker."""
        num_bytes = _size_of(task)
        entry = LaneEntry(Cost.PLAIN if num_bytes <= _PLAIN_BYTES else Cost.MODERATE, num_bytes)
        num_deaths = 0
        self._lanes.join(entry)
        try:
            while True:
                await entry.has_turn.wait()
                try:
                    answer = await self._ask_once(task, entry, on_size)
                except _WorkerLost as lost:
                    if (num_deaths := num_deaths + 1) == _DEATHS_TO_REFUSE:
                        raise _refusal(lost.attempt, "crashed the process that tried it") from None
                    continue
                if isinstance(answer, Problem):
                    raise Refusal.of(answer)
                if not isinstance(answer, Idle):
                    return answer
        finally:
            self._lanes.leave(entry)

    async def _ask_once(
        self, task: ToGuard, entry: LaneEntry, on_size: Callable[[int], None]
    ) -> Answer | Problem | Idle:
        """Returns Idle if the task was interrupted and must start again. That is not held against it."""
        worker = await self._acquire()
        monitor, attempt = WorkerMonitor(worker), _FIRST_ATTEMPT
        began_at = sent_at = time.monotonic()
        worker.channel.send(task)
        try:
            while time.monotonic() - began_at < attempt.timeout_s:
                message: FromGuard | None = await monitor.receive(on_size)
                if isinstance(message, Attempting):
                    attempt, began_at = message, time.monotonic()
                    cost = Cost.HIGH if attempt.is_costly else Cost.MODERATE
                    worker.channel.send(Permission(self._lanes.demote(entry, cost)))
                elif message is not None:
                    self._release(worker, may_have_grown=time.monotonic() - sent_at > _BRIEF_CHECK_S)
                    return message
                if monitor.cpu_s > CPU_LIMIT_S[entry.cost] and not self._lanes.demote(
                    entry, Cost(entry.cost + 1)
                ):
                    self._kill(worker)  # nothing else interrupts a decoder or a compiler
                    return Idle()
        except (EOFError, WorkerStuck) as error:
            self._kill_and_log(worker, attempt.activity)
            if isinstance(error, WorkerStuck) and error.is_stopped:
                return Idle()
            raise _WorkerLost(attempt) from None
        except Refusal:
            self._kill(worker)  # its answer is too large to read
            raise
        except asyncio.CancelledError:
            self._reclaiming.add(reclaiming := asyncio.create_task(self._reclaim(worker)))
            reclaiming.add_done_callback(self._reclaiming.discard)
            raise
        self._kill_and_log(worker, attempt.activity, timed_out=True)
        raise _refusal(attempt, f"took more than {attempt.timeout_s:g} s")

    async def _reclaim(self, worker: Child) -> None:
        """After a caller hangs up, lets a short check finish, which is cheaper than a new worker."""
        try:
            async with asyncio.timeout(_ABANDONED_CHECK_S):
                while isinstance(await worker.channel.receive(_refuse_if_large), Attempting):
                    worker.channel.send(Permission(is_granted=False))
            self._release(worker)
        except (EOFError, TimeoutError, Refusal):
            self._kill(worker)

    def _release(self, worker: Child, *, may_have_grown: bool = True) -> None:
        """Allocators keep what a large task took, so a worker that has grown is replaced."""
        if worker not in self._workers:
            return
        growth = _resident_bytes(worker) - self._workers[worker] if may_have_grown else 0
        if growth > _MAX_GROWTH_BYTES:
            log.info("guard worker replaced", pid=worker.pid, grown_mib=growth // 2**20)
            self._kill(worker)
        else:
            self._idle.put_nowait(worker)

    def _inspect_idle(self) -> None:
        """Kills idle workers that have grown or were stopped by a signal. A task monitors a busy one."""
        idle = [self._idle.get_nowait() for _ in range(self._idle.qsize())]
        for worker in filter(self._workers.__contains__, reversed(idle)):
            if sample_activity([worker.pid]).is_stopped:
                self._kill_and_log(worker, "idle")
            else:
                self._release(worker)

    async def _acquire(self) -> Child:
        while True:
            try:
                if self._idle.empty():
                    async with asyncio.timeout(_WAIT_FOR_IDLE_S):
                        worker = await self._idle.get()
                else:
                    worker = self._idle.get_nowait()
            except TimeoutError:
                self._wants_more.set()
                continue
            if not worker.channel.is_at_end:
                return worker
            self._kill(worker)

    def _needs_worker(self) -> bool:
        is_wanted, count = self._wants_more.is_set(), len(self.pids)
        self._wants_more.clear()
        return count < (self._max_workers if is_wanted else _FEWEST_WORKERS)

    async def _fork(self) -> None:
        worker = await self._launcher.fork("guard", FromGuard)
        worker.exit.add_done_callback(lambda _: self._kill(worker))
        # Its start must not count as the cost of its first task.
        monitor = WorkerMonitor(worker)
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                while await monitor.receive(_refuse_if_large) is None:
                    pass
        except (EOFError, WorkerStuck, TimeoutError) as error:
            self._kill(worker)
            raise LauncherError("the worker ended or hung as it started") from error
        self._workers[worker] = _resident_bytes(worker)
        self._idle.put_nowait(worker)

    def _kill_and_log(self, worker: Child, activity: str, *, timed_out: bool = False) -> None:
        log.warning("guard worker lost", pid=worker.pid, activity=activity, timed_out=timed_out)
        self._kill(worker)

    def _kill(self, worker: Child) -> None:
        self._workers.pop(worker, None)
        worker.kill()
        worker.channel.close()


def _size_of(task: ToGuard) -> int:
    if isinstance(task, Check):
        return task.num_bytes
    return len(task.content) + sum(len(call.arguments) for call in task.tool_calls)


def _resident_bytes(worker: Child) -> int:
    try:
        return int(psutil.Process(worker.pid).memory_info().rss)
    except psutil.Error:
        return 0


def _refuse_if_large(num_bytes: int) -> None:
    """Bounds a frame that is not counted in any request's reservation."""
    if num_bytes > _PLAIN_BYTES:
        raise Refusal(Code.REQUEST_TOO_LARGE, "The answer to an abandoned check is too large to read.")


def _refusal(attempt: Attempting, outcome: str) -> Refusal:
    message = (
        f"{attempt.activity.capitalize()} {outcome}. Send a simpler or smaller {attempt.param or 'request'}."
    )
    return Refusal(attempt.code, message, attempt.param)
