"""One run: start a server, record its undisturbed answers, inject faults under load, heal, and drain.

Before the drain, the gateway itself is killed under background responses, which the next must finish.
"""

import asyncio
import contextlib
import itertools
import json
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from .client import Client
from .differences import differences
from .drills import Drills
from .embeddings import EmbeddingWorkload
from .history import Attempt, GatewayDeath, History, Sample
from .nemesis import Nemesis
from .server import RunAborted, ServerUnderTest, has_standbys_ready
from .users import Users
from .workload import TEXT, ServedModel, Workload

_SAMPLE_S = 0.25
_REFERENCE_SHARE = 0.1  # of the duration
_MAX_CASES = 200
_MAX_PROBES = 64
_SETTLED_SAMPLES = 3
# Logits that are recomputed differ by less than this.
_TIE_IN_FLOAT32, _TIE_IN_HALF_PRECISION = 0.002, 0.25
_VECTOR_ERROR_IN_FLOAT32, _VECTOR_ERROR_IN_HALF_PRECISION = 0.001, 0.1


class RunOptions(NamedTuple):
    duration_s: float
    num_users: int
    timeout_s: float  # the longest that anything is waited for
    num_rounds: int = 0  # the faults go on past the duration until each has been injected this often
    num_gateway_kills: int = 0
    keeps_pages: bool = False  # in place, if the server runs on a CPU


class Run:
    def __init__(
        self, server: ServerUnderTest, history: History, options: RunOptions, show: Callable[[str], None]
    ) -> None:
        self._server = server
        self._history = history
        self._options = options
        self._show = show
        self._client = Client(server, history, options.timeout_s)
        drills = Drills(server, history, self._client, keeps_pages=options.keeps_pages)
        self._nemesis = Nemesis(server, history, self._client, drills, options.timeout_s)
        self._phase = "starting the server"

    async def perform(self) -> None:
        server, history = self._server, self._history
        sampler = asyncio.create_task(self._sample())
        try:
            await server.until(server.find_url, "the port to open", self._options.timeout_s)
            await self._nemesis.spoil_start()
            status = await self._settle()
            history.ready_at = server.now()
            workload = await self._choose_workload(status)
            await self._record_references(workload)
            await self._settle()
            history.before = await server.census()
            await self._inject_faults(workload)
            await self._probe_ties(await self._settle())
            await self._settle()
            history.after, history.census_at = await server.census(), server.now()
            # Only background responses outlive a gateway, and an embedding model gives none.
            for _ in range(0 if status["embedding_size"] else self._options.num_gateway_kills):
                sampler.cancel()  # a server that is not there makes no promise about its health
                await self._kill_gateway()
                sampler = asyncio.create_task(self._sample())
            await self._drain()
        except RunAborted as error:
            history.mishaps.append(str(error))
        finally:
            sampler.cancel()

    async def _choose_workload(self, status: dict[str, Any]) -> Workload:
        code, body = await self._server.ask(
            "POST", "/tokenize", {"prompt": TEXT, "add_special_tokens": False}
        )
        if code != 200:
            raise RunAborted(f"/tokenize said {code}: {body}")
        answer = json.loads(body)
        is_exact = self._history.is_exact = all(engine.get("exact") for engine in status["engines"])
        model = ServedModel(status["accepts_images"], answer["max_model_len"], answer["tokens"], is_exact)
        if not status["embedding_size"]:
            return Workload(self._history.seed, model)
        if not is_exact:
            is_float32 = "float32" in status["engines"][0]["device"]
            self._history.vector_tolerance = (
                _VECTOR_ERROR_IN_FLOAT32 if is_float32 else _VECTOR_ERROR_IN_HALF_PRECISION
            )
        return EmbeddingWorkload(self._history.seed, model)

    async def _record_references(self, workload: Workload) -> None:
        self._phase = "recording the undisturbed answers"
        cases, stop_at = self._history.cases, self._server.now() + _REFERENCE_SHARE * self._options.duration_s
        for case in workload.cases():
            if len(cases) >= _MAX_CASES or (
                len(cases) >= workload.num_kinds and self._server.now() > stop_at
            ):
                break
            await self._client.send(self._history.add_case(case), "reference", "whole", 0)
        if workload.has_decode_steps:
            await self._client.send(self._history.add_case(workload.drill()), "reference", "whole", 0)

    async def _inject_faults(self, workload: Workload) -> None:
        self._phase = "breaking it under load"
        users = Users(self._history, self._client, self._options.num_users)
        await self._nemesis.drill(workload, users)
        load = asyncio.create_task(users.run())
        try:
            stop_at = self._server.now() + self._options.duration_s
            await self._nemesis.run(workload, users, stop_at, self._options.num_rounds)
            self._phase = "letting it heal"
            users.stop()
            await load
        finally:
            load.cancel()

    async def _probe_ties(self, status: dict[str, Any]) -> None:
        """A difference is a near-tie if a tiny logit bias turns the undisturbed answer into the other."""
        margin = _TIE_IN_FLOAT32 if "float32" in status["engines"][0]["device"] else _TIE_IN_HALF_PRECISION
        probed = {attempt.probe_of for attempt in self._history.attempts}
        new = [each for each in differences(self._history) if (each.attempt, each.choice) not in probed]
        for difference in new[: 0 if self._history.is_exact else _MAX_PROBES]:
            bias = {str(difference.got): margin, str(difference.expected): -margin}
            case = self._history.attempts[difference.attempt].case
            probe = await self._client.send(case, "probe", "whole", 0, logit_bias=bias)
            probe.probe_of = difference.attempt, difference.choice

    async def _kill_gateway(self) -> None:
        self._phase = "killing the gateway"
        self._show(self._phase)
        server, history, timeout_s = self._server, self._history, self._options.timeout_s
        cases = itertools.cycle(n for n, case in enumerate(history.cases) if case.body.get("background"))
        first, num_resumed = len(history.attempts), server.count_logged("response resumed")
        readers: list[asyncio.Task[Attempt]] = []

        async def send(count: int, has_begun: Callable[[Attempt], object]) -> None:
            for _ in range(count):
                readers.append(
                    asyncio.create_task(self._client.send(next(cases), "load", "stream", len(readers)))
                )

            async def have_begun() -> bool:
                return sum(bool(has_begun(each) or each.endings) for each in history.attempts[first:]) == len(
                    readers
                )

            await server.until(have_begun, "the background responses to begin", timeout_s)

        try:
            engines = (await server.status())["engines"]
            await send(self._options.num_users - 1, lambda attempt: attempt.heard_at)
            # A small model could finish them all before the signal lands.
            for process in filter(None, (server.own(pid) for engine in engines for pid in engine["pids"])):
                process.suspend()
            await send(1, lambda attempt: attempt.events)
            killed_at = server.now()
            server.kill_and_restart()
            await server.until(server.find_url, "the next server's port to open", timeout_s)
            status, ready_at = await self._settle(), server.now()
            await asyncio.gather(*readers)
        finally:
            for reader in readers:
                reader.cancel()
        num_resumed = server.count_logged("response resumed") - num_resumed
        history.gateway_deaths.append(GatewayDeath(killed_at, ready_at, num_resumed))
        await self._probe_ties(status)

    async def _drain(self) -> None:
        """SIGTERM while streams run, and one more fault."""
        self._phase = "draining"
        server, history = self._server, self._history
        references = [attempt for attempt in history.attempts if attempt.purpose == "reference"]
        longest = max(references, key=lambda attempt: attempt.usage[1] if attempt.usage else 0)
        first = len(history.attempts)
        lanes = range(self._options.num_users)
        streams = asyncio.gather(*(self._client.send(longest.case, "load", "stream", lane) for lane in lanes))

        async def have_begun() -> bool:
            begun = [attempt for attempt in history.attempts[first:] if attempt.heard_at or attempt.endings]
            return len(begun) == len(lanes)

        await server.until(have_begun, "the last streams to begin", self._options.timeout_s)
        history.draining_at = server.now()
        server.gateway.send_signal(signal.SIGTERM)
        await self._nemesis.spoil_drain()
        await streams
        history.remains = await server.remains(self._options.timeout_s)

    async def _settle(self) -> dict[str, Any]:
        """Wait until every engine is ready, and the server's load and processes have stopped changing."""
        seen: list[object] = []

        async def look() -> dict[str, Any] | None:
            status = await self._server.status()
            if status.get("state") != "ready" or any(
                engine["state"] != "ready" for engine in status["engines"]
            ):
                return None
            await asyncio.sleep(_SAMPLE_S)
            if _is_runnable(status["launcher_pid"]) or not has_standbys_ready(status):
                seen.clear()  # one of them is still loading
            engines = [engine | {"memory_bytes": None} for engine in status["engines"]]
            seen.append((engines, status["guard_pids"], status["launcher_pid"], status["load"]))
            return status if seen[-_SETTLED_SAMPLES:] == seen[-1:] * _SETTLED_SAMPLES else None

        return await self._server.until(look, "the server to be ready", self._options.timeout_s)

    async def _sample(self) -> None:
        server, history = self._server, self._history
        while True:
            await asyncio.sleep(_SAMPLE_S)
            if not server.url:
                continue
            status = await server.status()
            engines = status.get("engines", [])
            (live, _), (health, _) = (
                await server.ask("GET", "/health/live"),
                await server.ask("GET", "/health"),
            )
            history.samples.append(
                Sample(
                    at=server.now(),
                    live=live,
                    health=health,
                    num_ready=sum(engine["state"] == "ready" for engine in engines),
                    num_restarts=sum(engine["restarts"] for engine in engines),
                    gateway_bytes=_resident_bytes(server.gateway.pid),
                    launcher_bytes=_resident_bytes(status.get("launcher_pid")),
                    is_idle=_is_idle(status),
                    num_recomputed=status["totals"]["recomputed_tokens"] if status else 0,
                )
            )
            num_faults = status["totals"]["faults"] if status else 0
            self._show(f"{self._phase}: {len(history.attempts)} requests, {num_faults} faults")


def _is_idle(status: dict[str, Any]) -> bool:
    """A process that waits for a core is not idle, and nor is a server that waits for its guard workers."""
    if not status or status["load"]["running"] or not status["guard_pids"]:
        return False
    if any(engine["state"] != "ready" for engine in status["engines"]):
        return False
    pids = [pid for engine in status["engines"] for pid in engine["pids"]]
    return not any(map(_is_runnable, [*pids, *status["guard_pids"], status["launcher_pid"]]))


def _is_runnable(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(pid) and psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _resident_bytes(pid: int | None) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss if pid else 0
    return 0
