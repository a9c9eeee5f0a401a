"""The kinds of fault that an engine can have: one table for diagnosis, injection and the chaos suite."""

from enum import Enum, StrEnum, auto
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import UNSET, UnsetType

LONG_RUN_STEPS = 16  # a request that decodes this long between two faults is making real progress
RESTART_BUDGET = 8  # how many engines or guard workers in a row may fail before they have served a request


class Symptom(Enum):
    CRASH = auto()  # the engine ends
    STALL = auto()  # the engine stops reporting
    FAILED_STEP = auto()  # the engine can recover without a restart
    WRONG_ANSWER = auto()  # the engine goes on, and only the canary can tell


class FaultTraits(NamedTuple):
    symptom: Symptom = Symptom.CRASH
    injectable: bool = False  # by the module of the same name in engine/checks/faults/
    cuda_code: int | None = None  # the error that means this kind, and leaves the device unusable
    signals: tuple[int, ...] = ()  # an engine that one of these ends has had this kind
    looks_like: str | None = None  # the kind that it is diagnosed as, if it can only be injected


class FaultKind(StrEnum):
    traits: FaultTraits

    def __new__(cls, value: str, traits: FaultTraits | None = None) -> Self:
        kind = str.__new__(cls, value)
        kind._value_, kind.traits = value, traits or FaultTraits()
        return kind

    @property
    def counted_as(self) -> "FaultKind":
        return FaultKind(self.traits.looks_like or self)

    ILLEGAL_ADDRESS = "illegal_address", FaultTraits(injectable=True, cuda_code=700)
    DEVICE_ASSERT = "device_assert", FaultTraits(injectable=True, cuda_code=710)
    DEVICE_ERROR = "device_error"  # any other error after which the device fails its probe
    OOM = "oom", FaultTraits(Symptom.FAILED_STEP, injectable=True)
    HANG = "hang", FaultTraits(Symptom.STALL, injectable=True)
    ABORT = "abort", FaultTraits(injectable=True, signals=(SIGABRT,))
    NAN = "nan", FaultTraits(Symptom.FAILED_STEP, injectable=True)
    SEGFAULT = "segfault", FaultTraits(injectable=True, signals=(SIGSEGV, SIGBUS, SIGILL, SIGFPE))
    SCRIBBLE = "scribble", FaultTraits(injectable=True, looks_like="segfault")
    KILLED = "killed"  # by any other signal
    CANARY = "canary", FaultTraits(Symptom.WRONG_ANSWER, injectable=True)
    EXCEPTION = "exception"
    START = "start"
    NODE_LOST = "node_lost"


INJECTABLE_KINDS = tuple(kind for kind in FaultKind if kind.traits.injectable)
DIAGNOSED_KINDS = tuple(kind for kind in FaultKind if not kind.traits.looks_like)
KIND_OF_CUDA_CODE = {kind.traits.cuda_code: kind for kind in FaultKind if kind.traits.cuda_code}
KIND_OF_SIGNAL = {number: kind for kind in FaultKind for number in kind.traits.signals}


class Fault(msgspec.Struct, frozen=True, tag=True):
    kind: FaultKind
    cause: str
    job_ids: tuple[int, ...] = ()


class Injection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A fault to cause on purpose: once, or with `seed` in every step that holds a request with that seed."""

    kind: FaultKind
    seed: int | None = None
    phase: Literal["decode"] | UnsetType = UNSET  # spares steps that compute the request's prompt or replay
    request_id: str | UnsetType = UNSET  # waits for a step of this live request, and ends with it
