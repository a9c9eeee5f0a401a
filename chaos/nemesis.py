"""The seeded schedule of faults. Each round shuffles one list, so that even a short run meets every kind."""

import asyncio
import contextlib
import itertools
import random
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import psutil

from ..contract.faults import INJECTABLE_KINDS, FaultKind, Symptom
from .client import Client
from .drills import Drills
from .history import DOUBLE_NAN, DRILL, STANDBY_LOST, Blow, History
from .server import RunAborted, ServerUnderTest, has_standbys_ready, standby_pids
from .users import Users
from .workload import Workload

Causes = dict[str, tuple[int, int]]  # by kind, the fewest and the most faults that the server may count
Action = tuple[str, Callable[[], Awaitable[Causes]]]

POISON_LANE = -1
_ONCE = (1, 1)
_PER_POISON = (1, 40)
_NUM_EVALUATION_PROMPTS = 8
_LONGEST_PAUSE_S = 0.4
_ROUNDS_PER_LAUNCHER = 4  # a new one imports torch, which costs as much as dozens of other faults
# Wrong answers are injected apart, by `_damage`, since the server does not notice them at once.
_INJECTED = [kind for kind in INJECTABLE_KINDS if kind.traits.symptom is not Symptom.WRONG_ANSWER]
_CRASHES = [kind for kind in _INJECTED if kind.traits.symptom is Symptom.CRASH]
_PLAIN_CRASHES = [kind for kind in _CRASHES if kind != FaultKind.SCRIBBLE]
_QUICK = [kind for kind in _INJECTED if kind.traits.symptom is not Symptom.STALL]
_POISONS = [kind for kind in _INJECTED if kind != FaultKind.DEVICE_ASSERT]  # which every round has
_KILL_GUARD = "kill a guard worker"
_KIND_OF_SIGNAL = {signal.SIGKILL: FaultKind.KILLED, signal.SIGSTOP: FaultKind.HANG}


class Nemesis:
    """Causes faults one at a time, and waits until the server has noticed each, so that counts are exact."""

    def __init__(
        self, server: ServerUnderTest, history: History, client: Client, drills: Drills, timeout_s: float
    ) -> None:
        self._server = server
        self._history = history
        self._client = client
        self._drills = drills
        self._timeout_s = timeout_s
        self._random = random.Random(f"nemesis {history.seed}")

    async def run(self, workload: Workload, users: Users, stop_at: float, num_rounds: int) -> None:
        for round_index in itertools.count():
            actions = self._round(workload, users)
            if round_index % _ROUNDS_PER_LAUNCHER == 0:
                actions.append(("kill the launcher", self._kill_launcher))
            self._random.shuffle(actions)
            for name, action in actions:
                await asyncio.sleep(self._random.uniform(0, _LONGEST_PAUSE_S))
                if self._server.now() >= stop_at and round_index >= num_rounds:
                    return
                await self._perform(name, action)

    async def drill(self, workload: Workload, users: Users) -> None:
        """Rounds have drills too, but a short run may not reach them."""
        for name, action in self._drill_actions(workload, users):
            await self._perform(name, action)

    async def spoil_start(self) -> None:
        await self._perform("kill the launcher as it loads", self._kill_launcher)

    async def spoil_drain(self) -> None:
        """The server may finish and exit first, so this does not wait to be noticed."""
        await self._perform("abort during the drain", partial(self._arm, FaultKind.ABORT))

    def _drill_actions(self, workload: Workload, users: Users) -> list[Action]:
        kinds = [self._random.choice(_PLAIN_CRASHES), FaultKind.SCRIBBLE] if workload.has_decode_steps else []
        return [(f"drill with {kind}", partial(self._drill, kind, users)) for kind in kinds]

    def _round(self, workload: Workload, users: Users) -> list[Action]:
        poisons = [FaultKind.DEVICE_ASSERT, *self._random.sample(_POISONS, 2)]
        crash = self._random.choice(_CRASHES)
        in_decode = partial(self._poison, workload, crash, in_decode=True)
        decode_poisons = [
            (f"poison decode steps with {crash}", in_decode),
            (f"poison decode steps with {crash}, impatiently", partial(in_decode, is_patient=False)),
        ]
        return [
            *((f"inject {kind}", partial(self._inject, kind)) for kind in _INJECTED + _QUICK),
            *((f"poison with {kind}", partial(self._poison, workload, kind)) for kind in poisons),
            *(decode_poisons if workload.has_decode_steps else []),
            (
                "poison with hang, impatiently",
                partial(self._poison, workload, FaultKind.HANG, is_patient=False),
            ),
            *self._drill_actions(workload, users),
            (DOUBLE_NAN, partial(self._inject_nan_twice, workload, users)),
            *[("kill the engine", partial(self._signal_engine, signal.SIGKILL))] * 4,
            *[("kill the engine as it recovers", self._kill_twice)] * 2,
            *[(_KILL_GUARD, self._kill_guard)] * 2,
            ("stop the engine", partial(self._signal_engine, signal.SIGSTOP)),
            ("damage the engine silently", partial(self._damage, workload)),
            ("kill the standby", self._kill_standby),
            ("reload", self._reload),
        ]

    async def _perform(self, name: str, action: Callable[[], Awaitable[Causes]]) -> None:
        self._server.note_processes()
        before, began_at = await self._server.status(), self._server.now()
        causes = await action()
        after = await self._server.status()
        num_restarts = _num_restarts(after) - _num_restarts(before) if before and after else 0
        num_met = after["incidents"][-1]["num_requests"] if after.get("incidents") else 0
        self._history.blows.append(Blow(name, began_at, self._server.now(), causes, num_restarts, num_met))

    async def _arm(self, kind: FaultKind, **fields: object) -> Causes:
        code, body = await self._server.ask("POST", "/admin/faults", {"kind": kind, **fields})
        if code >= 400 and self._history.draining_at is None:
            raise RunAborted(f"/admin/faults said {code}: {body}")
        return {}

    async def _inject(self, kind: FaultKind) -> Causes:
        await self._wait_for_affected(kind.counted_as)
        status = await self._when(_is_ready, "the engines to be ready")
        await self._arm(kind)
        await self._noticed(status, kind)
        return {kind.counted_as: _ONCE}

    async def _wait_for_affected(self, cause: str) -> None:
        """Wait for the end of the requests that met the last fault of this name or kind.

        Otherwise one could meet the same fault again and again, and the server would rightly blame it.
        """
        ends = [blow.ended_at for blow in self._history.blows if cause in (blow.name, *blow.causes)]
        met = [each for each in self._client.live if ends and each.began_at <= ends[-1]]

        async def have_ended() -> bool:
            return all(each.ended_at for each in met)

        await self._server.until(have_ended, f"the requests that met {cause!r}", self._timeout_s)

    async def _inject_nan_twice(self, workload: Workload, users: Users) -> Causes:
        """A crash comes first, so that the requests gather and share the next engine's first two steps."""
        numbers = map(self._history.add_case, workload.evaluation(_NUM_EVALUATION_PROMPTS))
        async with users.paused():
            await self._when(_is_idle, "the engines to be idle")
            for kind in (FaultKind.ABORT, FaultKind.NAN, FaultKind.NAN):
                await self._arm(kind)
            await asyncio.gather(
                *(self._client.send(each, "evaluation", "stream", POISON_LANE) for each in numbers)
            )
            await self._server.ask("DELETE", "/admin/faults")
        # With several replicas, the requests may go to another than the one that is armed.
        return {FaultKind.ABORT: (0, 1), FaultKind.NAN: (0, 2)}

    async def _drill(self, kind: FaultKind, users: Users) -> Causes:
        case = next(number for number, case in enumerate(self._history.cases) if case.name == DRILL)
        async with users.paused():
            status = await self._when(lambda s: _is_idle(s) and has_standbys_ready(s), "an idle server")
            await self._drills.run(case, kind, POISON_LANE, status)
        # With several replicas, the request may go to another than the one that is armed.
        return {kind.counted_as: _ONCE if len(status["engines"]) == 1 else (0, 1)}

    async def _poison(
        self, workload: Workload, kind: FaultKind, *, in_decode: bool = False, is_patient: bool = True
    ) -> Causes:
        await self._wait_for_affected(kind.counted_as)
        number = self._history.add_case(case := workload.poison())
        await self._arm(kind, seed=case.body["seed"], **({"phase": "decode"} if in_decode else {}))
        if is_patient:
            await self._client.send(number, "poison", "stream", POISON_LANE)
        else:
            await self._send_impatiently(number)
        await self._client.send(number, "retry", "whole", POISON_LANE)
        await self._server.ask("DELETE", "/admin/faults")
        return {kind.counted_as: _PER_POISON}

    async def _send_impatiently(self, case: int) -> None:
        """Give up after about one or two faults and send it again, until it gets an answer."""
        chance = random.Random(f"impatience {self._history.seed} {case}")
        for _ in range(_PER_POISON[1]):
            before, began_at = await self._when(bool, "/status"), self._server.now()
            sending = asyncio.create_task(self._client.send(case, "poison", "impatient", POISON_LANE))
            try:
                await self._noticed(before, "poison", unless=sending.done)
                await asyncio.wait([sending], timeout=chance.random() * (self._server.now() - began_at))
            finally:
                sending.cancel()
            await asyncio.wait([sending])
            if not sending.cancelled():
                return

    async def _damage(self, workload: Workload) -> Causes:
        """An engine runs its canary before it blames a request, so poison follows and saves the wait."""
        await self._when(_is_ready, "the engines to be ready")
        await self._arm(FaultKind.CANARY)
        return await self._poison(workload, FaultKind.NAN) | {FaultKind.CANARY: (0, 1)}

    async def _signal_engine(self, number: signal.Signals) -> Causes:
        await self._wait_for_affected(_KIND_OF_SIGNAL[number])
        status = await self._when(_is_ready, "the engines to be ready")
        pids = [pid for engine in status["engines"] for pid in engine["pids"]]
        if not self._signal(self._random.choice(pids), number):
            return await self._inject(FaultKind.ABORT)  # it is on another node
        await self._noticed(status, _KIND_OF_SIGNAL[number])
        return {_KIND_OF_SIGNAL[number]: _ONCE}

    async def _kill_twice(self) -> Causes:
        await self._wait_for_affected(FaultKind.KILLED)
        await self._wait_for_affected(FaultKind.ABORT)
        before = await self._when(_is_ready, "the engines to be ready")
        await self._inject(FaultKind.ABORT)
        status = await self._when(lambda status: bool(_pids(status) - _pids(before)), "a new engine")
        if not self._signal(min(_pids(status) - _pids(before)), signal.SIGKILL):
            return {FaultKind.ABORT: _ONCE}
        await self._noticed(status, FaultKind.KILLED)
        return {FaultKind.ABORT: _ONCE, FaultKind.KILLED: _ONCE}

    async def _kill_guard(self) -> Causes:
        await self._wait_for_affected(_KILL_GUARD)
        # Without a worker and without a launcher to start one, the server is right to say 503.
        status = await self._when(lambda status: len(status["guard_pids"]) > 1, "a spare guard worker")
        if self._signal(pid := self._random.choice(status["guard_pids"]), signal.SIGKILL):
            await self._when(
                lambda status: pid not in status["guard_pids"], "the worker's death to be noticed"
            )
        return {}

    async def _kill_standby(self) -> Causes:
        status = await self._when(
            lambda status: _is_ready(status) and has_standbys_ready(status), "a standby"
        )
        pids = standby_pids(status)
        if not pids or not self._signal(pid := self._random.choice(pids), signal.SIGKILL):
            return {}
        await self._when(lambda status: pid not in standby_pids(status), "the standby's death to be noticed")
        return {STANDBY_LOST: _ONCE}

    async def _kill_launcher(self) -> Causes:
        pid = (await self._when(lambda status: bool(status["launcher_pid"]), "a launcher"))["launcher_pid"]
        self._signal(pid, signal.SIGKILL)
        await self._when(lambda status: status["launcher_pid"] != pid, "the launcher's death to be noticed")
        return {}

    async def _reload(self) -> Causes:
        before = await self._when(_is_ready, "the engines to be ready")
        self._server.gateway.send_signal(signal.SIGHUP)
        await self._when(lambda status: _is_ready(status) and not _pids(status) & _pids(before), "the reload")
        return {}

    def _signal(self, pid: int, number: signal.Signals) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := self._server.own(pid):
                process.send_signal(number)
                return True
        return False

    async def _noticed(
        self, before: dict[str, Any], cause: str, unless: Callable[[], bool] = lambda: False
    ) -> None:
        await self._when(
            lambda status: status["totals"]["faults"] > before["totals"]["faults"] or unless(),
            f"a fault ({cause})",
        )

    async def _when(self, holds: Callable[[dict[str, Any]], bool], what: str) -> dict[str, Any]:
        async def look() -> dict[str, Any] | None:
            status = await self._server.status()
            return status if status and holds(status) else None

        return await self._server.until(look, what, self._timeout_s)


def _is_ready(status: dict[str, Any]) -> bool:
    return all(engine["state"] == "ready" for engine in status["engines"])


def _is_idle(status: dict[str, Any]) -> bool:
    return _is_ready(status) and not status["load"]["running"]


def _num_restarts(status: dict[str, Any]) -> int:
    return sum(engine["restarts"] for engine in status["engines"])


def _pids(status: dict[str, Any]) -> set[int]:
    return {pid for engine in status["engines"] for pid in engine["pids"]}
