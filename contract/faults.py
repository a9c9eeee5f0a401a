"""The names of the things that go wrong in an engine."""

from enum import StrEnum
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

LONG_RUN_STEPS = 16  # a request that decodes this long between two faults is making real progress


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
    """With a seed it fires in every step that holds such a request. Otherwise it fires once."""

    kind: FaultKind
    seed: int | None = None
    phase: Literal["decode"] | UnsetType = UNSET  # spares steps that compute the request's prompt or replay
    request_id: str | UnsetType = UNSET  # waits for a step of this live request, and ends with it
