"""One engine's processes on this machine, watched through their sockets, their CPU time and their memory."""

import asyncio
import math
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from ...contract.faults import KIND_OF_SIGNAL, Fault, FaultKind
from ...contract.messages import (
    Arm,
    Baseline,
    Cancel,
    CannotStart,
    Fired,
    Ready,
    Report,
    SpareCore,
    StandingBy,
    Start,
    Submit,
    TakeOver,
)
from ..processes.child import Child, describe_exit
from ..processes.forkserver import STACK_SIGNAL
from ..processes.launcher import LauncherError
from ..processes.watchdog import Watchdog, private_bytes, sample_activity
from .base import Death, Event, MemoryUse, StandbyReady
from .kept_files import KeptFiles

_EXIT_TIMEOUT_S = 60.0  # a large CUDA context takes many seconds to tear down
_FINAL_OUTPUT_S = 0.25  # for a failing engine's stack traces, or another rank's exit, to arrive
_MEMORY_INTERVAL_S = 1.0


class EngineLimits(NamedTuple):
    start_allowance_s: float
    hang_timeout_s: float


class LocalEngine:
    node = None

    def __init__(
        self,
        ranks: list[Child],
        first_slot: int,
        kept: KeptFiles,
        baseline: Baseline | None,
        limits: EngineLimits,
        check_files: Callable[[], Awaitable[None]] | None,
        on_standing_by: Callable[[StandbyReady], None] | None,
    ) -> None:
        """`check_files` is given if it reads the model's files as it starts, and `on_standing_by` if it is a
        standby. Either way, it gets ready only after `take_over`.
        """
        self._on_standing_by = on_standing_by
        self.has_weights = False
        self._limits = limits
        self._measured_at = -math.inf
        self._has_spared_core = asyncio.Event()  # also set once it has been stopped
        self._check_files = check_files
        self._is_checking_files = self._is_stopped = False
        self.pids = [child.pid for child in ranks]
        self._ranks = ranks
        self._watchdog = Watchdog(limits.hang_timeout_s)
        self._watchdog.expect_start(limits.start_allowance_s, time.monotonic())
        self._events: asyncio.Queue[Event] = asyncio.Queue(64)
        self._rendezvous = tempfile.TemporaryDirectory(prefix="selfright-") if len(ranks) > 1 else None
        path = str(Path(self._rendezvous.name, "ranks")) if self._rendezvous else None
        is_standby = on_standing_by is not None
        for rank, child in enumerate(ranks):
            child.channel.send(Start(first_slot + rank, rank, path, baseline, is_standby, kept.path(rank)))
        coroutines = [self._watch(), *map(self._listen, ranks)]
        self._tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        for task in list(self._tasks):
            task.add_done_callback(self._on_task_done)

    def take_over(self, watchdog: Watchdog) -> None:
        """The last engine must be dead. The replica's `watchdog` knows how long its steps took."""
        self._on_standing_by, self._watchdog = None, watchdog
        watchdog.expect_start(self._limits.start_allowance_s, time.monotonic())
        for child in self._ranks:
            child.channel.send(TakeOver())

    async def spare_core(self) -> None:
        """Returns between two steps. If the engine hangs instead, the watchdog has it stopped."""
        self._ranks[0].channel.send(SpareCore(is_spared=True))
        await self._has_spared_core.wait()

    def return_core(self) -> None:
        if not self._is_stopped:
            self._has_spared_core.clear()
            self._ranks[0].channel.send(SpareCore(is_spared=False))

    def send(self, message: Submit | Cancel | Arm) -> None:
        self._ranks[0].channel.send(message)

    async def receive(self) -> Event:
        return await self._events.get()

    async def stop(self) -> bool:
        self._is_stopped = True
        self._has_spared_core.set()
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
                elif isinstance(message, Ready) or (isinstance(message, StandingBy) and message.has_weights):
                    if death := await self._death_by_changed_files():
                        await self._events.put(death)
                        return
                    self._note_loaded()
                await self._pass_on(message)
        except EOFError:
            await child.wait(_EXIT_TIMEOUT_S / 10)
            await self._report_death(self._fault_of_exit(child))
        else:
            await self._on_reported_fault(child, message)

    def _note_loaded(self) -> None:
        self.has_weights, self._check_files = True, None
        self._end_rendezvous()
        # From here on, what it prints is logged only if it fails, in the incident's record.
        for child in self._ranks:
            child.echoes_output = False

    async def _pass_on(self, message: Ready | Report | Fired | StandingBy | SpareCore) -> None:
        now = time.monotonic()
        if isinstance(message, SpareCore):
            if message.is_spared:
                self._has_spared_core.set()
            return
        if isinstance(message, StandingBy):
            if self._on_standing_by:
                self._watchdog.expect_start(math.inf, now)  # it may wait for ever, but not be stopped
                self._on_standing_by(StandbyReady(message.has_weights))
            return
        if isinstance(message, Ready):
            self._watchdog.expect_step(None, now)
        await self._events.put(message)
        # A report comes between two steps, so a step's own tensors are mostly left out.
        if isinstance(message, Report) and now - self._measured_at >= _MEMORY_INTERVAL_S:
            self._measured_at = now
            await self._events.put(MemoryUse(max(map(private_bytes, self.pids))))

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
