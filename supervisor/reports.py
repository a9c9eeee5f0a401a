"""Applies the report that an engine sends after each step to the journal and the policy."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..contract.errors import Refusal
from ..contract.faults import FaultKind
from ..contract.messages import Report
from .dispatcher import Dispatcher
from .incidents.log import IncidentLog
from .journal import RequestState
from .policy.fault_history import ProgressKind
from .policy.policy import Policy
from .snapshot import Totals


class ReportHandler:
    def __init__(
        self,
        policy: Policy,
        dispatcher: Dispatcher,
        incidents: IncidentLog,
        totals: Totals,
        observe_pause: Callable[[float], None],
    ) -> None:
        self._policy = policy
        self._dispatcher = dispatcher
        self._journal = dispatcher.journal
        self._incidents = incidents
        self._totals = totals
        self._observe_pause = observe_pause
        self._steps: defaultdict[int, list[RequestState]] = defaultdict(list)  # by replica

    def handle(self, replica: int, report: Report) -> None:
        now = time.monotonic()
        self._totals.add_tally(report.tally)
        for request in self._journal.requests_of(report.accepted):
            self._policy.accepted(replica, request.number)
        self._record_outputs(replica, report, now)
        self._record_faults(replica, report)
        self._begin_step(replica, report.next_step.job_ids if report.next_step else [], now)

    def forget_step(self, replica: int) -> None:
        """The replica's engine has gone."""
        self._steps.pop(replica, None)

    def _record_outputs(self, replica: int, report: Report, now: float) -> None:
        progress = dict.fromkeys(self._keep_features(replica, report), ProgressKind.PREFILL)
        for output in report.outputs:
            if not (job_state := self._journal.jobs.get(output.job_id)):
                continue
            request = job_state.request
            try:
                request.on_output(output)
            except Refusal as refusal:
                progress.pop(request, None)
                self._dispatcher.end(request, refusal.problem)
                continue
            num_repeated = min(output.num_computed_tokens, job_state.furthest) - output.start
            self._totals.recomputed_tokens += max(0, num_repeated)
            if kind := job_state.record(output):
                progress[request] = max(kind, progress.get(request, kind))
            else:
                self._policy.replayed(request.number, now)
            if job_state.finish_reason:
                self._journal.detach([job_state])
        for request, kind in progress.items():
            self._note_progress(request, kind, now)
            if not request.live_jobs:
                self._dispatcher.end(request)

    def _keep_features(self, replica: int, report: Report) -> Iterator[RequestState]:
        """Stores the step's image features, and yields the requests for which they are progress."""
        for key, features in report.features.items():
            self._dispatcher.features.add(key, features)
            for request in self._steps[replica]:
                if key in request.units and key not in request.encoded_keys:
                    request.encoded_keys.add(key)
                    request.position += 1
                    yield request

    def _note_progress(self, request: RequestState, kind: ProgressKind, now: float) -> None:
        self._policy.progressed(request.number, request.position, kind, now)
        request.news.set()
        pause_s = request.timeline.end_pause(now)
        if pause_s is not None and request.timeline.first_token_at is not None:
            self._observe_pause(pause_s)
        request.timeline.note_progress(now, has_token=kind > ProgressKind.PREFILL)

    def _record_faults(self, replica: int, report: Report) -> None:
        """These are the faults that the engine outlived. One that ends it comes as a `Death`."""
        dispatcher = self._dispatcher
        for fault in report.survived:
            requests = self._journal.requests_of(fault.job_ids)
            self._incidents.open(replica, fault, requests, requests, [], restarted=False)
            if fault.kind == FaultKind.NAN:
                dispatcher.features.discard(key for request in requests for key in request.units)
        if not report.survived:
            self._incidents.close(replica)
        for fault in report.culprits:
            for request in self._journal.requests_of(fault.job_ids):
                problem = dispatcher.put_in_quarantine(
                    request.fingerprint, request.request_id, fault.kind, fault.cause
                )
                dispatcher.end(request, problem)
        for job_id, problem in report.failures.items():
            for request in self._journal.requests_of([job_id]):
                dispatcher.end(request, problem)

    def _begin_step(self, replica: int, job_ids: list[int], now: float) -> None:
        step = self._steps[replica] = self._journal.requests_of(job_ids)
        cancelled = self._dispatcher.cancelled_in_step(replica, job_ids)
        numbers = frozenset(request.number for request in (*step, *cancelled))
        self._policy.step_began(replica, numbers if job_ids else None, now)
        for request in step:
            if not request.has_started:
                request.timeline.scheduled_at = now
                request.news.set()
