"""What one server has learned about harmful requests, for the next. These are part of the stored format."""

import msgspec

from ..contract.faults import FaultKind

EVIDENCE_S = 600.0  # for how long it holds


class Quarantined(msgspec.Struct, frozen=True, tag=True):
    fingerprint: str
    request_id: str
    kind: FaultKind
    cause: str
    expires_at: float


class Suspected(msgspec.Struct, frozen=True, tag=True):
    """A request that met engine faults and has made no real progress since. See `policy/fault_history.py`."""

    fingerprint: str
    num_faults: int
    num_solo_faults: int
    solo_kind: FaultKind | None
    position: int
    num_decode_steps: int


Evidence = Quarantined | Suspected
