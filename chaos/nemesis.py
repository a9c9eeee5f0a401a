"""The seeded schedule of faults. It is a shuffled deck, so that even a short run meets every kind."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import psutil

from ..contract.faults import FaultKind
from .client import Client
from .history import Blow, History
from .subject import Subject
from .workload import Workload

Causes = dict[str, tuple[int, int]]

POISON_LANE = -1
_ONCE = (1, 1)
_PER_POISON = (1, 40)
_LONGEST_CALM_S = 0.4
_POISONS = (FaultKind.ILLEGAL_ADDRESS, FaultKind.ABORT, FaultKind.NAN, FaultKind.OOM, FaultKind.HANG)
_INJECTED = (*_POISONS, FaultKind.DEVICE_ASSERT, FaultKind.SEGFAULT)
_KIND_OF_SIGNAL = {signal.SIGKILL: FaultKind.KILLED, signal.SIGSTOP: FaultKind.HANG}


class Nemesis:
    """Each blow waits until the server has noticed it, so that the faults can be counted exactly."""

    def __init__(self, subject: Subject, history: History, client: Client, timeout_s: float) -> None:
        self._subject = subject
        self._history = history
        self._client = client
        self._timeout_s = timeout_s
        self._random = random.Random(f"nemesis {history.seed}")

    async def run(self, workload: Workload, stop_at: float) -> None:
        while True:
            deck = self._deck(workload)
            self._random.shuffle(deck)
            for name, blow in deck:
                await asyncio.sleep(self._random.uniform(0, _LONGEST_CALM_S))
                if self._subject.now() >= stop_at:
                    return
                await self._strike(name, blow)

    async def spoil_start(self) -> None:
        await self._strike("kill the launcher as it loads", self._kill_launcher)

    async def spoil_drain(self) -> None:
        """The server may finish and exit first, so this does not wait to be noticed."""
        await self._strike("abort during the drain", partial(self._arm, FaultKind.ABORT))

    def _deck(self, workload: Workload) -> list[tuple[str, Callable[[], Awaitable[Causes]]]]:
        poisons = [FaultKind.DEVICE_ASSERT, *self._random.sample(_POISONS, 2)]
        return [
            *((f"inject {kind}", partial(self._inject, kind)) for kind in _INJECTED),
            *(
                (f"inject {kind}", partial(self._inject, kind))
                for kind in _INJECTED
                if kind != FaultKind.HANG
            ),
            *((f"poison with {kind}", partial(self._poison, workload, kind)) for kind in poisons),
            *[("kill the engine", partial(self._signal_engine, signal.SIGKILL))] * 4,
            *[("kill the engine as it recovers", self._kill_twice)] * 2,
            *[("kill a guard worker", self._kill_guard)] * 2,
            ("stop the engine", partial(self._signal_engine, signal.SIGSTOP)),
            ("damage the engine silently", partial(self._damage, workload)),
            ("kill the launcher", self._kill_launcher),
            ("reload", self._reload),
        ]

    async def _strike(self, name: str, blow: Callable[[], Awaitable[Causes]]) -> None:
        self._subject.note_family()
        began_at = self._subject.now()
        causes = await blow()
        self._history.blows.append(Blow(name, began_at, self._subject.now(), causes))

    async def _arm(self, kind: FaultKind, seed: int | None = None) -> Causes:
        await self._subject.ask("POST", "/admin/faults", {"kind": kind, "seed": seed})
        return {}

    async def _inject(self, kind: FaultKind) -> Causes:
        if kind == FaultKind.NAN:
            await self._outwait_last_nan()
        status = await self._when(_is_whole, "the engines to be ready")
        await self._arm(kind)
        await self._noticed(status, kind)
        return {kind: _ONCE}

    async def _outwait_last_nan(self) -> None:
        """A second NaN in the same request is no passing fault: it costs a conviction or a restart."""
        ends = [blow.ended_at for blow in self._history.blows if blow.causes == {FaultKind.NAN: _ONCE}]
        met = [attempt for attempt in self._history.attempts if ends and attempt.began_at <= ends[-1]]
        await self._when(lambda _: all(attempt.ended_at for attempt in met), "the last NaN's requests")

    async def _poison(self, workload: Workload, kind: FaultKind) -> Causes:
        self._history.cases.append(case := workload.poison())
        number = len(self._history.cases) - 1
        await self._arm(kind, case.body["seed"])
        await self._client.send(number, "poison", "stream", POISON_LANE)
        await self._client.send(number, "retry", "whole", POISON_LANE)
        await self._subject.ask("DELETE", "/admin/faults")
        return {kind: _PER_POISON}

    async def _damage(self, workload: Workload) -> Causes:
        """A busy engine runs its canary only before it blames a request, so it is given one to blame."""
        await self._when(_is_whole, "the engines to be ready")
        await self._arm(FaultKind.CANARY)
        return await self._poison(workload, FaultKind.NAN) | {FaultKind.CANARY: (0, 1)}

    async def _signal_engine(self, number: signal.Signals) -> Causes:
        status = await self._when(_is_whole, "the engines to be ready")
        pids = [pid for engine in status["engines"] for pid in engine["pids"]]
        if not self._signal(self._random.choice(pids), number):
            return await self._inject(FaultKind.ABORT)  # it is on another node
        await self._noticed(status, _KIND_OF_SIGNAL[number])
        return {_KIND_OF_SIGNAL[number]: _ONCE}

    async def _kill_twice(self) -> Causes:
        before = await self._when(_is_whole, "the engines to be ready")
        await self._inject(FaultKind.ABORT)
        status = await self._when(lambda status: bool(_pids(status) - _pids(before)), "a new engine")
        if not self._signal(min(_pids(status) - _pids(before)), signal.SIGKILL):
            return {FaultKind.ABORT: _ONCE}
        await self._noticed(status, FaultKind.KILLED)
        return {FaultKind.ABORT: _ONCE, FaultKind.KILLED: _ONCE}

    async def _kill_guard(self) -> Causes:
        status = await self._when(lambda status: bool(status["guard_pids"]), "a guard worker")
        self._signal(self._random.choice(status["guard_pids"]), signal.SIGKILL)
        return {}

    async def _kill_launcher(self) -> Causes:
        pid = (await self._when(lambda status: bool(status["launcher_pid"]), "a launcher"))["launcher_pid"]
        self._signal(pid, signal.SIGKILL)
        await self._when(lambda status: status["launcher_pid"] != pid, "the launcher's death to be noticed")
        return {}

    async def _reload(self) -> Causes:
        before = await self._when(_is_whole, "the engines to be ready")
        self._subject.gateway.send_signal(signal.SIGHUP)
        await self._when(lambda status: _is_whole(status) and not _pids(status) & _pids(before), "the reload")
        return {}

    def _signal(self, pid: int, number: signal.Signals) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := self._subject.own(pid):
                process.send_signal(number)
                return True
        return False

    async def _noticed(self, before: dict[str, Any], kind: FaultKind) -> None:
        await self._when(
            lambda status: status["totals"]["faults"] > before["totals"]["faults"], f"a fault ({kind})"
        )

    async def _when(self, holds: Callable[[dict[str, Any]], bool], what: str) -> dict[str, Any]:
        async def look() -> dict[str, Any] | None:
            status = await self._subject.status()
            return status if status and holds(status) else None

        return await self._subject.until(look, what, self._timeout_s)


def _is_whole(status: dict[str, Any]) -> bool:
    return all(engine["state"] == "ready" for engine in status["engines"])


def _pids(status: dict[str, Any]) -> set[int]:
    return {pid for engine in status["engines"] for pid in engine["pids"]}
