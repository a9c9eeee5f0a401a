"""Keeps the engines running and the requests on them. The gateway calls only `Supervisor`.

Each event, from the gateway or from an engine, is told to the policy (`policy/`), and the actions that the
policy then decides on are carried out here. `replica.py` starts and stops engines, `dispatcher.py` moves
requests on and off them, and `reports.py` records their tokens in the journal.
"""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import structlog
from msgspec import UNSET

from ..contract.checks import Checked
from ..contract.errors import Code, Problem, Refusal, StartupError, shown
from ..contract.faults import DIAGNOSED_KINDS, RESTART_BUDGET, FaultKind, Injection
from ..contract.jobs import Output
from ..contract.messages import Baseline, Fired, Ready, Report
from ..contract.model import Capacity
from .dispatcher import Dispatcher
from .evidence import Evidence, Quarantined
from .hosts.base import Death, Event, Host, MemoryUse, StandbyLost, StandbyNews, StandbyReady
from .incidents.injections import Injections
from .incidents.log import IncidentLog
from .incidents.writer import IncidentWriter
from .journal import JobState, RequestState
from .policy.actions import (
    Action,
    Dispatch,
    GiveUp,
    Reject,
    RetireEngine,
    StartEngine,
    StartStandby,
    Withdraw,
)
from .policy.lifecycle import ReplicaState
from .policy.policy import DECIDE_INTERVAL_S, Policy
from .replica import ReplicaRunner
from .reports import ReportHandler
from .snapshot import ReplicaSnapshot, Snapshot, StandbySnapshot, Totals

log = structlog.get_logger()


class RecoveryObserver(Protocol):
    def observe_recovery(self, seconds: float) -> None:
        """The time from a fault until its replica worked again."""

    def observe_pause(self, seconds: float) -> None:
        """The time from a reply's last token before a fault to its next."""


class Supervisor:
    def __init__(
        self,
        hosts: Sequence[Host],
        observer: RecoveryObserver,
        writer: IncidentWriter | None = None,
        max_growth_bytes: float = math.inf,
    ) -> None:
        self._max_growth_bytes = max_growth_bytes
        self.has_started = asyncio.Event()
        self.recovering_s = 0.0  # the total time for which faults have held requests up
        self.start_s = 0.0  # how long the last cold start of an engine took
        self._runners = [
            ReplicaRunner(index, host, self._on_event, self._on_stopped, self._give_up)
            for index, host in enumerate(hosts)
        ]
        self._policy = Policy(len(hosts))
        self._totals = Totals()
        self._injections = Injections([runner.send for runner in self._runners])
        self._incidents = IncidentLog(observer.observe_recovery, writer, self._injections)
        self._dispatcher = Dispatcher(self._policy, self._runners, self._injections, self._totals)
        self._reports = ReportHandler(
            self._policy, self._dispatcher, self._incidents, self._totals, observer.observe_pause
        )
        self._journal = self._dispatcher.journal
        self._baseline: Baseline | None = None
        self._has_baseline = asyncio.Event()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._last_ready_at = time.monotonic()
        self._is_running = False

    @property
    def capacity(self) -> Capacity | None:
        """The size of each engine's KV cache, once one has started."""
        return self._baseline.capacity if self._baseline else None

    @property
    def is_running(self) -> bool:
        return self._is_running

    @property
    def outage_s(self) -> float:
        """For how long no engine has been ready."""
        is_up = any(replica.state == ReplicaState.READY for replica in self._policy.replicas)
        return 0.0 if is_up else time.monotonic() - self._last_ready_at

    async def run(self) -> None:
        """Supervise until cancelled. Raises StartupError when it gives up."""
        self._is_running = True
        if any(runner.keeps_standby for runner in self._runners):
            self._policy.standbys_requested()
        try:
            while not self._failure.done():
                self._act()
                began_at, is_recovering = time.monotonic(), self._is_recovering()
                await asyncio.wait([self._failure], timeout=DECIDE_INTERVAL_S)
                self.recovering_s += (time.monotonic() - began_at) * is_recovering
            raise self._failure.result()
        finally:
            self._is_running = False
            message = "The server is stopping. Send the request again, to another server if there is one."
            for request in list(self._journal.requests.values()):
                self._dispatcher.end(request, Problem(Code.ENGINE_UNAVAILABLE, message))
            for runner in self._runners:
                runner.cancel()
            await asyncio.gather(*(runner.close() for runner in self._runners))

    def submit(
        self,
        request_id: str,
        checked: Checked,
        on_end: Callable[[], None] = lambda: None,
        on_output: Callable[[Output], None] = lambda output: None,
    ) -> RequestState:
        """The request's tokens appear in the state that this returns. Pass it to `end` when done with it."""
        if not self._is_running:
            raise Refusal(Code.ENGINE_UNAVAILABLE, "The server is stopping. Try another, or try again later.")
        request = self._dispatcher.open(request_id, checked, on_end, on_output)
        self._act()
        return request

    def stop_job(self, job_state: JobState) -> None:
        """Finish one job early, as at a stop string. The request's other jobs go on."""
        self._dispatcher.stop_job(job_state)

    def end(self, request: RequestState, problem: Problem | None = None) -> None:
        """Cancel whatever of the request is still running. Does nothing if it has ended already."""
        self._dispatcher.end(request, problem)

    def quarantine(self, fingerprint: str, request_id: str, kind: FaultKind, cause: str) -> Problem:
        """For a request that the gateway has found to be poison. Returns the error for its caller."""
        return self._dispatcher.put_in_quarantine(fingerprint, request_id, kind, cause)

    def evidence(self) -> list[Evidence]:
        return [*self._dispatcher.quarantine.entries, *self._policy.suspects(time.monotonic())]

    def restore(self, evidence: list[Evidence]) -> None:
        for record in evidence:
            if isinstance(record, Quarantined):
                self._dispatcher.quarantine.restore(record)
            else:
                self._policy.suspect_restored(record, time.monotonic())

    def reload(self) -> None:
        self._dispatcher.quarantine.clear()
        self._policy.reload_requested()
        self._act()

    def inject(self, injection: Injection) -> None:
        live_ids = (request.request_id for request in self._journal.requests.values())
        if injection.request_id is not UNSET and injection.request_id not in live_ids:
            message = f"No live request has the id {shown(injection.request_id)}; name one that is running."
            raise Refusal(Code.INVALID_VALUE, message, "request_id")
        busiest = max(
            self._policy.replicas, key=lambda each: (len(each.requests), each.state == ReplicaState.READY)
        )
        names_a_request = injection.seed is not None or injection.request_id
        self._injections.add(injection, None if names_a_request else busiest.index)

    def disarm(self) -> None:
        self._injections.clear()

    def snapshot(self) -> Snapshot:
        replicas = [
            ReplicaSnapshot(
                state=replica.state,
                pids=runner.engine.pids if runner.engine else [],
                node=runner.engine.node if runner.engine else None,
                num_restarts=runner.num_restarts,
                num_requests=len(replica.requests),
                load=runner.load,
                ready=runner.ready,
                memory_bytes=runner.memory_bytes,
                standby=StandbySnapshot(replica.standby.state, runner.standby_pids, runner.num_standbys_lost)
                if self._policy.keeps_standbys
                else None,
            )
            for runner, replica in zip(self._runners, self._policy.replicas, strict=True)
        ]
        return Snapshot(
            replicas=replicas,
            capacity=self.capacity,
            num_requests=len(self._journal.requests),
            num_unfinished_jobs=sum(len(request.live_jobs) for request in self._journal.requests.values()),
            totals=copy.deepcopy(self._totals),
            fault_counts={kind: self._incidents.counts[kind] for kind in DIAGNOSED_KINDS},
            incidents=list(self._incidents.recent),
            quarantined=self._dispatcher.quarantine.entries,
        )

    def _is_recovering(self) -> bool:
        requests = self._journal.requests.values()
        is_replaying = any(request.timeline.paused_at is not None for request in requests)
        return bool(self._baseline and (self.outage_s or is_replaying or self._policy.is_isolating))

    def _act(self) -> None:
        if self._is_running and not self._failure.done():
            for action in self._policy.decide(time.monotonic()):
                self._perform(action)

    def _perform(self, action: Action) -> None:
        match action:
            case Dispatch(request, replica):
                self._dispatcher.dispatch(request, replica)
            case Withdraw(request, replica):
                self._dispatcher.withdraw(request, replica)
            case Reject():
                self._dispatcher.reject(action, self._incidents.recent[-1].cause)
            case StartEngine(replica, trust):
                self._runners[replica].start_engine(partial(self._baseline_for, replica), trust)
                self._check_started()
            case StartStandby(replica):
                assert self._baseline is not None
                self._runners[replica].start_standby(self._baseline)
            case RetireEngine(replica, requests):
                if self._policy.replicas[replica].has_grown:
                    grown_mib = self._runners[replica].grown_bytes // 2**20
                    log.warning("engine replaced", engine=replica, grown_mib=grown_mib)
                self._dispatcher.detach_all(requests)
                self._stop_engine(replica)
            case GiveUp():
                message = (
                    f"The engine failed {RESTART_BUDGET} times in a row without serving a request, so the "
                    f"restart budget is used up. The last fault was: {self._incidents.recent[-1].cause}."
                )
                self._give_up(StartupError(message))

    async def _baseline_for(self, replica: int) -> Baseline | None:
        """The first replica's first engine measures the baseline, which all later engines must match."""
        if replica > 0:
            await self._has_baseline.wait()
        return self._baseline

    def _stop_engine(self, replica: int) -> None:
        if self._runners[replica].ready:
            self._last_ready_at = time.monotonic()
        self._reports.forget_step(replica)
        self._runners[replica].stop_engine()

    def _give_up(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _check_started(self) -> None:
        """The server has started once an engine is up and each other replica is up or has failed once."""
        if not self.outage_s and all(each.ready or each.num_restarts > 0 for each in self._runners):
            self.has_started.set()

    def _on_event(self, replica: int, event: Event | StandbyNews) -> None:
        match event:
            case Report():
                self._reports.handle(replica, event)
            case Ready():
                self._on_ready(replica, event)
            case Fired(injection):
                self._injections.note_fired(injection, replica)
            case Death():
                self._on_death(replica, event)
            case MemoryUse():
                is_past_bound = self._runners[replica].grown_bytes > self._max_growth_bytes
                self._policy.engine_grew(replica, is_past_bound=is_past_bound)
            case StandbyReady(has_weights):
                self._policy.standby_ready(replica, has_weights=has_weights)
            case StandbyLost():
                self._policy.standby_lost(replica, time.monotonic())
        self._act()

    def _on_ready(self, replica: int, ready: Ready) -> None:
        self._baseline = ready.baseline
        self._has_baseline.set()
        self._policy.engine_ready(replica, time.monotonic())
        self._incidents.close(replica)
        self._injections.arm(replica)
        if self._policy.replicas[replica].has_cold_start:
            self.start_s = time.monotonic() - self._policy.replicas[replica].started_at
        restarts = self._runners[replica].num_restarts
        log.info("engine ready", engine=replica, on=ready.description, restarts=restarts)
        self._check_started()

    def _on_death(self, replica: int, death: Death) -> None:
        fault = death.fault
        if self._baseline is None and fault.kind != FaultKind.KILLED:
            message = f"The engine did not start ({fault.kind}: {fault.cause})."
            self._give_up(StartupError(fault.cause if death.is_hopeless else message))
        self._stop_engine(replica)
        affected = self._dispatcher.detach_all(sorted(self._policy.replicas[replica].requests))
        for request in affected:
            request.was_interrupted = True
        if fault.kind == FaultKind.CANARY:
            self._dispatcher.features.clear()  # the engine that computed them gave wrong answers
        numbers = self._policy.engine_failed(replica, fault.kind, time.monotonic())
        if not self._failure.done():
            suspects = [request for request in affected if request.number in numbers]
            self._incidents.open(replica, fault, affected, suspects, death.last_output, restarted=True)

    def _on_stopped(self, replica: int) -> None:
        self._policy.engine_gone(replica, time.monotonic())
        self._act()
