"""The names of the things that go wrong in an engine."""

from enum import StrEnum

import msgspec


class FaultKind(StrEnum):
    ILLEGAL_ADDRESS = "illegal_address"
    DEVICE_ASSERT = "device_assert"
    DEVICE_ERROR = "device_error"  # any other error after which the device fails its probe
    OOM = "oom"
    HANG = "hang"
    ABORT = "abort"
    SEGFAULT = "segfault"
    KILLED = "killed"
    NAN = "nan"
    CANARY = "canary"  # a wrong answer to a known question
    EXCEPTION = "exception"
    START = "start"
    NODE_LOST = "node_lost"


class Fault(msgspec.Struct, frozen=True, tag=True):
    kind: FaultKind
    cause: str
    job_ids: tuple[int, ...] = ()


INJECTABLE_KINDS = (
    FaultKind.ILLEGAL_ADDRESS,
    FaultKind.DEVICE_ASSERT,
    FaultKind.OOM,
    FaultKind.HANG,
    FaultKind.ABORT,
    FaultKind.NAN,
    FaultKind.SEGFAULT,
    FaultKind.CANARY,
)


class Injection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Without a seed it fires once, in the next step. With one, in every step that holds such a request."""

    kind: FaultKind
    seed: int | None = None
