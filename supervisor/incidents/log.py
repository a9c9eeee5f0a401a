"""The record of each fault: in the log, in /status, in the counters and, if asked for, in a file."""

import time
from collections import Counter, deque
from collections.abc import Callable

import structlog

from ...contract.faults import Fault, FaultKind
from ..journal import RequestState
from .incident import Incident
from .injections import Injections
from .writer import IncidentWriter

_MAX_INCIDENTS = 100
_MAX_REQUEST_IDS = 64

log = structlog.get_logger()


class IncidentLog:
    def __init__(
        self, observe_recovery: Callable[[float], None], writer: IncidentWriter | None, injections: Injections
    ) -> None:
        self.recent: deque[Incident] = deque(maxlen=_MAX_INCIDENTS)
        self.counts: Counter[FaultKind] = Counter()
        self._observe_recovery = observe_recovery
        self._writer = writer
        self._injections = injections
        self._open: deque[tuple[Incident, float]] = deque(maxlen=_MAX_INCIDENTS)

    def open(
        self,
        engine: int,
        fault: Fault,
        affected: list[RequestState],
        suspects: list[RequestState],
        last_output: list[str],
        *,
        restarted: bool,
    ) -> None:
        self.counts[fault.kind] += 1
        incident = Incident(
            id=self.counts.total(),
            time=time.time(),
            engine=engine,
            kind=fault.kind,
            cause=fault.cause,
            restarted=restarted,
            num_requests=len(affected),
            requests=[request.request_id for request in affected[:_MAX_REQUEST_IDS]],
            last_output=last_output,
        )
        self.recent.append(incident)
        self._open.append((incident, time.monotonic()))
        log.error(
            "engine fault",
            incident=incident.id,
            engine=engine,
            kind=fault.kind.value,
            cause=fault.cause,
            requests=incident.requests,
            last_output=last_output,
        )
        if self._writer:
            seeds = {job_state.job.seed for request in suspects for job_state in request.jobs}
            self._writer.write(incident, fault, suspects, self._injections.of_seeds(seeds))

    def close(self, engine: int) -> None:
        """This engine works again."""
        for entry in [entry for entry in self._open if entry[0].engine == engine]:
            self._open.remove(entry)
            incident, began_at = entry
            incident.recovery_seconds = round(time.monotonic() - began_at, 4)
            self._observe_recovery(incident.recovery_seconds)
