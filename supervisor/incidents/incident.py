"""One fault, as /status shows it."""

import msgspec

from ...contract.faults import FaultKind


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
