"""The thin layer around the policy: it turns what engines do into events, and actions into I/O."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field

import structlog
from msgspec import UNSET

from ..contract.checks import Checked
from ..contract.errors import Code, Problem, Refusal, StartupError, shown
from ..contract.faults import Fault, FaultKind, Injection
from ..contract.jobs import Output
from ..contract.messages import Arm, Baseline, Cancel, Fired, Load, Ready, Report, Submit, Tally
from .features import FeatureStore
from .hosts.base import Death, Engine, Host
from .incidents.injections import Injections
from .incidents.log import Incident, IncidentLog
from .incidents.quarantine import Quarantine
from .journal import JobState, Journal, RequestState
from .policy.isolation import MAX_REPLAYS_WITHOUT_PROGRESS, Verdict
from .policy.fault_history import Gain
from .policy.lifecycle import RESTART_BUDGET, State
from .policy.policy import Action, Dispatch, GiveUp, Policy, Reject, RetireEngine, StartEngine, Withdraw
from .processes.launcher import LauncherError

_TICK_S = 0.05

log = structlog.get_logger()


@dataclass
class Seat:
    """One replica's present engine, and what is known of it."""

    host: Host
    engine: Engine | None = None
    ready: Ready | None = None
    load: Load = field(default_factory=Load)
    num_starts: int = 0
    task: "asyncio.Task[None] | None" = None
    step: list[RequestState] = field(default_factory=list)
    recalled: dict[int, RequestState] = field(
        default_factory=dict
    )  # by job id, while the engine may still run it

    @property
    def num_restarts(self) -> int:
        return max(0, self.num_starts - 1)


@dataclass
class Totals:
    resumed: int = 0
    recomputed_tokens: int = 0
    quarantined: int = 0
    engine: Tally = field(default_factory=Tally)


class Supervisor:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self.seats = [Seat(host) for host in hosts]
        self.policy = Policy(len(hosts))
        self.journal = Journal()
        self.incidents = IncidentLog()
        self.quarantine = Quarantine()
        self.features = FeatureStore()
        self.injections = Injections()
        self.totals = Totals()
        self.baseline: Baseline | None = None
        self.on_incident: Callable[[Incident, Fault, list[RequestState]], None] = lambda *_: None
        self.on_pause: Callable[[float], None] = lambda seconds: None
        self.recovering_s = 0.0  # in all, the time in which faults have held requests up
        self.start_s = 0.0  # how long the last engine took to start
        self.has_started = asyncio.Event()
        self._has_baseline = asyncio.Event()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._last_ready_at = time.monotonic()
        self._is_running = False

    @property
    def outage_s(self) -> float:
        """For how long no engine has been ready."""
        is_up = any(replica.state == State.READY for replica in self.policy.replicas)
        return 0.0 if is_up else time.monotonic() - self._last_ready_at

    async def run(self) -> None:
        """Supervise until cancelled. Raises StartupError when it gives up."""
        self._is_running = True
        try:
            while not self._failure.done():
                self._act()
                began_at, is_recovering = time.monotonic(), self._is_recovering()
                await asyncio.wait([self._failure], timeout=_TICK_S)
                self.recovering_s += (time.monotonic() - began_at) * is_recovering
            raise self._failure.result()
        finally:
            self._is_running = False
            self.fail_all(
                "The server is stopping. Send the request again, to another server if there is one."
            )
            for seat in self.seats:
                if seat.task:
                    seat.task.cancel()
            await asyncio.gather(*(seat.engine.stop() for seat in self.seats if seat.engine))
            await asyncio.gather(*(seat.host.close() for seat in self.seats))

    def submit(
        self,
        request_id: str,
        checked: Checked,
        on_end: Callable[[], None] = lambda: None,
        on_output: Callable[[Output], None] = lambda output: None,
    ) -> RequestState:
        if not self._is_running:
            raise Refusal(Code.ENGINE_UNAVAILABLE, "The server is stopping. Try another, or try again later.")
        if conviction := self.quarantine.find(checked.fingerprint):
            raise Refusal.of(conviction.problem)
        flight = self.journal.open(request_id, checked, on_end, on_output)
        self.policy.arrived(
            flight.number, flight.fingerprint, time.monotonic(), len(flight.jobs), flight.affinity
        )
        self._act()
        return flight

    def stop_job(self, track: JobState) -> None:
        """The reader has all that it wants of this job."""
        if track.finish_reason is None:
            track.finish_reason = "stop"
            self._recall(track.flight, [track])
            if not track.flight.live_jobs:
                self.end(track.flight)

    def end(self, flight: RequestState, problem: Problem | None = None) -> None:
        if flight.number in self.journal.flights:
            self.policy.left(flight.number, time.monotonic(), is_finished=not flight.live_jobs)
            self._close(flight, problem)

    def fail_all(self, message: str) -> None:
        for flight in list(self.journal.flights.values()):
            self.end(flight, Problem(Code.ENGINE_UNAVAILABLE, message))

    def reload(self) -> None:
        self.quarantine.clear()
        self.policy.reload_requested()
        self._act()

    def inject(self, injection: Injection) -> None:
        live_ids = (flight.request_id for flight in self.journal.flights.values())
        if injection.request_id is not UNSET and injection.request_id not in live_ids:
            message = f"No live request has the id {shown(injection.request_id)}; name one that is running."
            raise Refusal(Code.INVALID_VALUE, message, "request_id")
        busiest = max(
            self.policy.replicas, key=lambda replica: (len(replica.loads), replica.state == State.READY)
        )
        target = busiest.index if injection.seed is None and not injection.request_id else None
        self.injections.add(injection, target)
        self._tell(Arm(injection), target)

    def disarm(self) -> None:
        self.injections.clear()
        self._tell(Arm(None), None)

    def _drop_injection(self, request_id: str) -> None:
        if self.injections.drop_for(request_id):
            self._tell(Arm(None), None)
            for replica in range(len(self.seats)):
                self._arm(replica)

    def _arm(self, replica: int) -> None:
        for injection in self.injections.armed_on(replica):
            self._tell(Arm(injection), replica)

    def _is_recovering(self) -> bool:
        flights = self.journal.flights.values()
        is_replaying = any(flight.timeline.paused_at is not None for flight in flights)
        return bool(self.baseline and (self.outage_s or is_replaying or self.policy.is_isolating))

    def _tell(self, message: Submit | Cancel | Arm, replica: int | None) -> None:
        for index, seat in enumerate(self.seats):
            if replica in (None, index) and seat.engine and seat.ready:
                seat.engine.send(message)

    def _act(self) -> None:
        if self._is_running and not self._failure.done():
            for action in self.policy.decide(time.monotonic()):
                self._perform(action)

    def _perform(self, action: Action) -> None:
        match action:
            case Dispatch(request, replica):
                self._dispatch(self.journal.flights[request], replica)
            case Withdraw(request, _):
                flight = self.journal.flights[request]
                self._recall(flight, flight.jobs)
                flight.replica = None
                flight.timeline.pause()
            case StartEngine(replica):
                self.seats[replica].num_starts += 1
                self._occupy(replica, self._live(replica))
                self._note_start()
            case RetireEngine(replica):
                self._vacate(replica)
                self._occupy(replica, self._bury(replica))
            case Reject(request, verdict, kind):
                self._reject(request, verdict, kind)
            case GiveUp():
                last = self.incidents.recent[-1]
                self._give_up(
                    StartupError(f"{RESTART_BUDGET} engines in a row were of no use; the last: {last.cause}.")
                )

    def _occupy(self, replica: int, work: Coroutine[None, None, None]) -> None:
        def report_bug(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self._give_up(error)

        seat = self.seats[replica]
        if seat.task and seat.task is not asyncio.current_task():
            seat.task.cancel()
        seat.task = asyncio.create_task(work)
        seat.task.add_done_callback(report_bug)

    def _give_up(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    async def _live(self, replica: int) -> None:
        """One engine, from its start to its death."""
        seat = self.seats[replica]
        if replica > 0:
            await self._has_baseline.wait()
        try:
            seat.engine = await seat.host.start_engine(self.baseline)
        except LauncherError as error:
            self._on_death(replica, Death(Fault(FaultKind.START, str(error))))
            return
        while seat.task is asyncio.current_task():
            match await seat.engine.receive():
                case Report() as report:
                    self._on_report(replica, report)
                case Ready() as ready:
                    self._on_ready(replica, ready)
                case Fired(injection):
                    self.injections.note_fired(injection, replica)
                    if injection.request_id:
                        self._drop_injection(injection.request_id)
                case Death() as death:
                    self._on_death(replica, death)
            self._act()

    async def _bury(self, replica: int) -> None:
        seat = self.seats[replica]
        if seat.engine and not await seat.engine.stop():
            raise StartupError(
                f"Engine processes {seat.engine.pids} will not die; restart this machine or its driver."
            )
        seat.engine = None
        self.policy.engine_gone(replica, time.monotonic())
        self._act()

    def _on_ready(self, replica: int, ready: Ready) -> None:
        seat = self.seats[replica]
        seat.ready = ready
        self.baseline = ready.baseline
        self._has_baseline.set()
        self.policy.engine_ready(replica, time.monotonic())
        self.incidents.close(replica)
        self._arm(replica)
        self.start_s = time.monotonic() - self.policy.replicas[replica].started_at
        log.info("engine ready", engine=replica, on=ready.description, restarts=seat.num_restarts)
        self._note_start()

    def _note_start(self) -> None:
        """A replica that fails to start must not keep the others from serving."""
        if not self.outage_s and all(each.ready or each.num_restarts > 0 for each in self.seats):
            self.has_started.set()

    def _on_report(self, replica: int, report: Report) -> None:
        seat, now = self.seats[replica], time.monotonic()
        seat.load = report.load
        for name in Tally.__struct_fields__:
            setattr(self.totals.engine, name, getattr(self.totals.engine, name) + getattr(report.tally, name))
        for flight in self.journal.flights_of(report.accepted):
            self.policy.accepted(replica, flight.number)
        self._record(seat, report, now)
        self._note_troubles(replica, report)

        job_ids = report.next_step.job_ids if report.next_step else []
        seat.step = self.journal.flights_of(job_ids)
        seat.recalled = {job_id: seat.recalled[job_id] for job_id in seat.recalled.keys() & job_ids}
        in_step = frozenset(flight.number for flight in (*seat.step, *seat.recalled.values()))
        self.policy.step_began(replica, in_step if job_ids else None, now)
        for flight in seat.step:
            if not flight.has_started:
                flight.timeline.scheduled_at = now
                flight.news.set()

    def _record(self, seat: Seat, report: Report, now: float) -> None:
        gains = dict.fromkeys(self._keep_features(seat, report), Gain.PREFILL)
        for output in report.outputs:
            if not (track := self.journal.jobs.get(output.job_id)):
                continue
            try:
                track.flight.on_output(output)
            except Refusal as refusal:
                gains.pop(track.flight, None)
                self.end(track.flight, refusal.problem)
                continue
            num_repeated = min(output.num_computed_tokens, track.furthest) - output.start
            self.totals.recomputed_tokens += max(0, num_repeated)
            if gain := track.record(output):
                gains[track.flight] = max(gain, gains.get(track.flight, gain))
            else:
                self.policy.replayed(track.flight.number, now)
            if track.finish_reason:
                self.journal.recall([track])
        for flight, gain in gains.items():
            self._note_progress(flight, gain, now)
            if not flight.live_jobs:
                self.end(flight)

    def _keep_features(self, seat: Seat, report: Report) -> Iterator[RequestState]:
        """Yields the requests that these bring further."""
        for key, features in report.features.items():
            self.features.add(key, features)
            for flight in seat.step:
                if key in flight.units and key not in flight.encoded_keys:
                    flight.encoded_keys.add(key)
                    flight.position += 1
                    yield flight

    def _note_progress(self, flight: RequestState, gain: Gain, now: float) -> None:
        self.policy.progressed(flight.number, flight.position, gain, now)
        flight.news.set()
        pause_s = flight.timeline.end_pause(now)
        if pause_s is not None and flight.timeline.first_token_at is not None:
            self.on_pause(pause_s)
        flight.timeline.note_progress(now, has_token=gain > Gain.PREFILL)

    def _note_troubles(self, replica: int, report: Report) -> None:
        for fault in report.survived:
            flights = self.journal.flights_of(fault.job_ids)
            self._open_incident(replica, fault, flights, flights, None)
            if fault.kind == FaultKind.NAN:
                self.features.discard(key for flight in flights for key in flight.units)
        if not report.survived:
            self.incidents.close(replica)
        for fault in report.culprits:
            for flight in self.journal.flights_of(fault.job_ids):
                self.end(flight, self._convict(flight, fault.kind, fault.cause))
        for job_id, problem in report.failures.items():
            for flight in self.journal.flights_of([job_id]):
                self.end(flight, problem)

    def _on_death(self, replica: int, death: Death) -> None:
        fault = death.fault
        if self.baseline is None and fault.kind != FaultKind.KILLED:
            message = (
                fault.cause
                if death.is_hopeless
                else f"The engine did not start ({fault.kind}: {fault.cause})."
            )
            self._give_up(StartupError(message))
        affected = self._vacate(replica)
        for flight in affected:
            flight.was_interrupted = True
        if fault.kind == FaultKind.CANARY:
            self.features.clear()
        suspects = self.policy.engine_failed(replica, fault.kind, time.monotonic())
        if not self._failure.done():
            self._open_incident(
                replica, fault, affected, [f for f in affected if f.number in suspects], death
            )
        self._occupy(replica, self._bury(replica))

    def _open_incident(
        self,
        replica: int,
        fault: Fault,
        affected: list[RequestState],
        suspects: list[RequestState],
        death: Death | None,
    ) -> None:
        request_ids = [flight.request_id for flight in affected]
        last_output = death.last_output if death else []
        incident = self.incidents.open(replica, fault, request_ids, last_output, restarted=death is not None)
        self.on_incident(incident, fault, suspects)

    def _vacate(self, replica: int) -> list[RequestState]:
        seat = self.seats[replica]
        if seat.ready:
            self._last_ready_at = time.monotonic()
        seat.ready, seat.load, seat.step = None, Load(), []
        flights = [flight for flight in self.journal.flights.values() if flight.replica == replica]
        for flight in flights:
            self.journal.recall(flight.jobs)
            flight.replica = None
            flight.timeline.pause()
        return flights

    def _dispatch(self, flight: RequestState, replica: int) -> None:
        self.totals.resumed += flight.was_interrupted
        flight.timeline.num_resumptions += flight.was_interrupted
        flight.was_interrupted = False
        jobs, units = self.journal.check_out(flight, replica), self.features.complete(flight.units)
        self._tell(Submit(jobs, units, flight.fingerprint, flight.request_id), replica)

    def _recall(self, flight: RequestState, tracks: list[JobState]) -> None:
        if job_ids := self.journal.recall(tracks):
            assert flight.replica is not None
            self.seats[flight.replica].recalled |= dict.fromkeys(job_ids, flight)
            self._tell(Cancel(job_ids), flight.replica)

    def _reject(self, request: int, verdict: Verdict, kind: FaultKind) -> None:
        """Its caller may have left already, and then the quarantine awaits the retry."""
        departed = {flight.number: flight for seat in self.seats for flight in seat.recalled.values()}
        flight = self.journal.flights.get(request) or departed[request]
        if verdict == Verdict.GUILTY:
            problem = self._convict(flight, kind, self.incidents.recent[-1].cause)
        else:
            message = (
                f"The engine failed {MAX_REPLAYS_WITHOUT_PROGRESS} times under this request; try it later."
            )
            problem = Problem(Code.ENGINE_UNAVAILABLE, message)
        if request in self.journal.flights:
            self._close(flight, problem)

    def _convict(self, flight: RequestState, kind: FaultKind, cause: str) -> Problem:
        if conviction := self.quarantine.find(flight.fingerprint):
            return conviction.problem  # a copy's
        self.totals.quarantined += 1
        log.error("request quarantined", request_id=flight.request_id, kind=kind.value, cause=cause)
        return self.quarantine.add(flight.fingerprint, flight.request_id, kind, cause).problem

    def _close(self, flight: RequestState, problem: Problem | None) -> None:
        self._recall(flight, flight.jobs)
        self._drop_injection(flight.request_id)
        self.journal.close(flight, problem)
