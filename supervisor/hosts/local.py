"""Engines on this machine: forked by the launcher, and watched through their sockets and their CPU time."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from ...contract.faults import KIND_OF_SIGNAL, Fault, FaultKind
from ...contract.messages import Arm, Baseline, Cancel, CannotStart, FromEngine, Ready, Report, Start, Submit
from ...contract.settings import Settings
from ..processes.child import Child, describe_exit
from ..processes.forkserver import STACK_SIGNAL, forks
from ..processes.launcher import Launcher, LauncherError
from ..processes.watchdog import Watchdog, sample_activity
from .base import Death, Event

_EXIT_TIMEOUT_S = 60.0  # a large CUDA context takes many seconds to tear down
_FINAL_OUTPUT_S = 0.25  # for a failing engine's stack traces, or another rank's exit, to arrive
_FIRST_START_ALLOWANCE_S = 600.0


class LocalHost:
    def __init__(self, launcher: Launcher, settings: Settings, first_slot: int) -> None:
        self._launcher = launcher
        self._num_ranks = settings.num_ranks
        self._first_slot = first_slot
        self._watchdog = Watchdog(settings.hang_timeout)

    async def start_engine(self, baseline: Baseline | None) -> "LocalEngine":
        # On a CPU, a later native engine inherits the launcher's copy of the weights, and reads no file.
        card = self._launcher.card
        is_cpu_fork = card.limits.device == "cpu" and forks(self._launcher.settings) and not card.delegate
        check_files = None if baseline and is_cpu_fork else self._launcher.check_files
        if check_files:
            await check_files()
        ranks: list[Child] = []
        try:
            for _ in range(self._num_ranks):
                ranks.append(await self._launcher.fork("engine", FromEngine))
        except BaseException:
            for child in ranks:
                child.kill()
                child.channel.close()
            raise
        allowance_s = card.start_allowance_s + (0 if baseline else _FIRST_START_ALLOWANCE_S)
        self._watchdog.expect_start(allowance_s, time.monotonic())
        return LocalEngine(ranks, self._first_slot, baseline, self._watchdog, check_files)

    async def close(self) -> None:
        """The launcher ends whatever it has forked."""


class LocalEngine:
    node = None

    def __init__(
        self,
        ranks: list[Child],
        first_slot: int,
        baseline: Baseline | None,
        watchdog: Watchdog,
        check_files: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """`check_files` is given if this engine reads the model's files as it starts."""
        self._check_files = check_files
        self._is_checking_files = False
        self.pids = [child.pid for child in ranks]
        self._ranks = ranks
        self._watchdog = watchdog
        self._events: asyncio.Queue[Event] = asyncio.Queue(64)
        self._rendezvous = tempfile.TemporaryDirectory(prefix="selfright-") if len(ranks) > 1 else None
        path = str(Path(self._rendezvous.name, "ranks")) if self._rendezvous else None
        for rank, child in enumerate(ranks):
            child.channel.send(Start(first_slot + rank, rank, path, baseline))
        coroutines = [self._watch(), *map(self._listen, ranks)]
        self._tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        for task in list(self._tasks):
            task.add_done_callback(self._on_task_done)

    def send(self, message: Submit | Cancel | Arm) -> None:
        self._ranks[0].channel.send(message)

    async def receive(self) -> Event:
        return await self._events.get()

    async def stop(self) -> bool:
        for task in self._tasks:
            task.cancel()
        for child in self._ranks:
            child.echoes_output = False
            child.kill()
            child.channel.close()
        exit_codes = await asyncio.gather(*(child.wait(_EXIT_TIMEOUT_S) for child in self._ranks))
        self._end_rendezvous()
        return None not in exit_codes

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        """If a task that watches the engine raises, the engine is replaced, or it could hang unnoticed."""
        if not task.cancelled() and (error := task.exception()):
            fault = Fault(FaultKind.EXCEPTION, f"watching the engine raised {error!r}")
            self._tasks.append(asyncio.create_task(self._report_death(fault)))

    async def _listen(self, child: Child) -> None:
        try:
            while not isinstance(message := await child.channel.receive(), Fault | CannotStart):
                if isinstance(message, Report):
                    self._watchdog.expect_step(
                        message.next_step.flops if message.next_step else None, time.monotonic()
                    )
                elif isinstance(message, Ready):
                    if death := await self._death_by_changed_files():
                        await self._events.put(death)
                        return
                    self._check_files = None  # it has its own copy of the weights now
                    self._watchdog.expect_step(None, time.monotonic())
                    self._end_rendezvous()
                    # From here on, what it prints is logged only if it fails, in the incident's record.
                    for each in self._ranks:
                        each.echoes_output = False
                await self._events.put(message)
        except EOFError:
            await child.wait(_EXIT_TIMEOUT_S / 10)
            await self._report_death(self._fault_of_exit(child))
        else:
            await self._on_reported_fault(child, message)

    async def _on_reported_fault(self, child: Child, message: Fault | CannotStart) -> None:
        if isinstance(message, CannotStart):
            await self._report_death(Fault(FaultKind.START, message.message), is_hopeless=True)
            return
        if message.kind == FaultKind.EXCEPTION and len(self._ranks) > 1:
            # A rank also raises when another has died, so give that death time to be reported first.
            await asyncio.sleep(_FINAL_OUTPUT_S)
        await asyncio.sleep(0)  # its traceback was written first, and is ready to be read
        await self._report_death(message)

    def _fault_of_exit(self, child: Child) -> Fault:
        who = "the engine" if len(self._ranks) == 1 else f"rank {self._ranks.index(child)}"
        if not child.exit.done():
            return Fault(FaultKind.EXCEPTION, f"{who} closed its socket")
        exit_code = child.exit.result()
        kind = KIND_OF_SIGNAL.get(-exit_code, FaultKind.KILLED) if exit_code < 0 else FaultKind.EXCEPTION
        return Fault(kind, f"{who} {describe_exit(exit_code)}")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._watchdog.tick_s)
            if self._is_checking_files or not self._watchdog.is_check_due(time.monotonic()):
                continue
            activity = sample_activity(self.pids)
            if self._watchdog.is_hung(activity, time.monotonic()):
                break
        if activity.is_stopped:
            await self._report_death(Fault(FaultKind.HANG, "the engine's process was stopped"))
            return
        cause = f"no progress in {self._watchdog.allowance_s:.3g} s"
        for child in self._ranks:
            child.echoes_output = False
            child.signal(STACK_SIGNAL)
        await asyncio.sleep(_FINAL_OUTPUT_S)
        await self._report_death(Fault(FaultKind.HANG, cause))

    async def _report_death(self, fault: Fault, *, is_hopeless: bool = False) -> None:
        death = Death(fault, [line for child in self._ranks for line in child.output], is_hopeless)
        await self._events.put(await self._death_by_changed_files() or death)

    async def _death_by_changed_files(self) -> Death | None:
        """Weights that change during a start can cause any fault, or none, so the files are checked."""
        if self._check_files is None:
            return None
        self._is_checking_files = True
        try:
            await self._check_files()
        except LauncherError as error:
            return Death(Fault(FaultKind.START, str(error)), is_hopeless=True)
        finally:
            self._is_checking_files = False
        return None

    def _end_rendezvous(self) -> None:
        if self._rendezvous:
            self._rendezvous.cleanup()
