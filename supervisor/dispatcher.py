"""Moves requests on and off engines, and ends them. The policy says where and when."""

import time
from collections.abc import Callable, Iterable, Sequence

import structlog

from ..contract.checks import Checked
from ..contract.errors import Code, Problem, Refusal
from ..contract.faults import FaultKind
from ..contract.jobs import Output
from ..contract.messages import Cancel, Submit
from .features import FeatureStore
from .incidents.injections import Injections
from .incidents.quarantine import Quarantine, problem_of
from .journal import JobState, Journal, RequestState
from .policy.actions import Reject
from .policy.isolation import MAX_REPLAYS_WITHOUT_PROGRESS, RejectReason
from .policy.policy import Policy
from .replica import ReplicaRunner
from .snapshot import Totals

log = structlog.get_logger()


class Dispatcher:
    def __init__(
        self, policy: Policy, runners: Sequence[ReplicaRunner], injections: Injections, totals: Totals
    ) -> None:
        self.journal = Journal()
        self.features = FeatureStore()
        self.quarantine = Quarantine()
        self._policy = policy
        self._runners = runners
        self._injections = injections
        self._totals = totals
        # For each replica, by job id: jobs that were cancelled, but may still be in its engine's step.
        self._cancelled: list[dict[int, RequestState]] = [{} for _ in runners]

    def open(
        self,
        request_id: str,
        checked: Checked,
        on_end: Callable[[], None],
        on_output: Callable[[Output], None],
    ) -> RequestState:
        if entry := self.quarantine.find(checked.fingerprint):
            raise Refusal.of(problem_of(entry))
        request = self.journal.open(request_id, checked, on_end, on_output)
        self._policy.arrived(
            request.number, request.fingerprint, time.monotonic(), len(request.jobs), request.affinity
        )
        return request

    def dispatch(self, number: int, replica: int) -> None:
        request = self.journal.requests[number]
        self._totals.resumed += request.was_interrupted
        request.timeline.num_resumptions += request.was_interrupted
        request.timeline.replica = replica
        request.was_interrupted = False
        jobs, units = self.journal.attach(request), self.features.complete(request.units)
        self._runners[replica].send(Submit(jobs, units, request.fingerprint, request.request_id))

    def withdraw(self, number: int, replica: int) -> None:
        request = self.journal.requests[number]
        self._cancel(request, request.jobs, replica)
        request.timeline.pause()

    def detach_all(self, numbers: Iterable[int]) -> list[RequestState]:
        """The engine of these requests has gone. Returns those that have not ended."""
        requests = [self.journal.requests[number] for number in numbers if number in self.journal.requests]
        for request in requests:
            self.journal.detach(request.jobs)
            request.timeline.pause()
        return requests

    def cancelled_in_step(self, replica: int, job_ids: Iterable[int]) -> Iterable[RequestState]:
        """A step begins with these jobs. Forgets the cancelled jobs that it leaves out."""
        cancelled = self._cancelled[replica]
        self._cancelled[replica] = {job_id: cancelled[job_id] for job_id in cancelled.keys() & job_ids}
        return self._cancelled[replica].values()

    def stop_job(self, job_state: JobState) -> None:
        if job_state.finish_reason is None:
            job_state.finish_reason, request = "stop", job_state.request
            self._cancel(request, [job_state], self._policy.replica_of(request.number))
            if not request.live_jobs:
                self.end(request)

    def end(self, request: RequestState, problem: Problem | None = None) -> None:
        if request.number in self.journal.requests:
            replica = self._policy.replica_of(request.number)
            self._policy.left(request.number, time.monotonic(), is_finished=not request.live_jobs)
            self._close(request, replica, problem)

    def reject(self, action: Reject, cause: str) -> None:
        """Poison is quarantined even if its caller has hung up, so that the retry is refused."""
        hung_up = {request.number: request for jobs in self._cancelled for request in jobs.values()}
        request = self.journal.requests.get(action.request) or hung_up[action.request]
        if action.reason == RejectReason.POISON:
            problem = self.put_in_quarantine(request.fingerprint, request.request_id, action.kind, cause)
        else:
            message = (
                f"The engine failed {MAX_REPLAYS_WITHOUT_PROGRESS} times under this request; try it later."
            )
            problem = Problem(Code.ENGINE_UNAVAILABLE, message)
        if request.number in self.journal.requests:
            self._close(request, action.replica, problem)

    def put_in_quarantine(self, fingerprint: str, request_id: str, kind: FaultKind, cause: str) -> Problem:
        """Returns the error for its caller."""
        if entry := self.quarantine.find(fingerprint):
            return problem_of(entry)  # a copy of it is there already
        self._totals.quarantined += 1
        log.error("request quarantined", request_id=request_id, kind=kind.value, cause=cause)
        return problem_of(self.quarantine.add(fingerprint, request_id, kind, cause))

    def _cancel(self, request: RequestState, job_states: list[JobState], replica: int | None) -> None:
        if job_ids := self.journal.detach(job_states):
            assert replica is not None
            self._cancelled[replica] |= dict.fromkeys(job_ids, request)
            self._runners[replica].send(Cancel(job_ids))

    def _close(self, request: RequestState, replica: int | None, problem: Problem | None) -> None:
        self._cancel(request, request.jobs, replica)
        self._injections.drop_for(request.request_id)
        self.journal.close(request, problem)
