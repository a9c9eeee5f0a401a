"""The record of each fault: in the log, in /status, in the counters and, if asked for, in a file."""

import time
from collections import Counter, deque
from collections.abc import Callable

import msgspec
import structlog

from ...contract.faults import Fault, FaultKind

_MAX_INCIDENTS = 100
_MAX_REQUEST_IDS = 64

log = structlog.get_logger()


class Incident(msgspec.Struct):
    id: int
    time: float
    engine: int
    kind: FaultKind
    cause: str
    restarted: bool  # false if the engine cured the fault itself
    num_requests: int
    requests: list[str]
    last_output: list[str]
    recovery_seconds: float | None = None
    file: str | None = None


class IncidentLog:
    def __init__(self) -> None:
        self.recent: deque[Incident] = deque(maxlen=_MAX_INCIDENTS)
        self.counts: Counter[FaultKind] = Counter()
        self.on_recovery: Callable[[float], None] = lambda seconds: None
        self._open: deque[tuple[Incident, float]] = deque(maxlen=_MAX_INCIDENTS)

    def open(
        self, engine: int, fault: Fault, request_ids: list[str], last_output: list[str], *, restarted: bool
    ) -> Incident:
        self.counts[fault.kind] += 1
        incident = Incident(
            id=self.counts.total(),
            time=time.time(),
            engine=engine,
            kind=fault.kind,
            cause=fault.cause,
            restarted=restarted,
            num_requests=len(request_ids),
            requests=request_ids[:_MAX_REQUEST_IDS],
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
        return incident

    def close(self, engine: int) -> None:
        """This engine works again."""
        for entry in [entry for entry in self._open if entry[0].engine == engine]:
            self._open.remove(entry)
            incident, began_at = entry
            incident.recovery_seconds = round(time.monotonic() - began_at, 4)
            self.on_recovery(incident.recovery_seconds)
