"""What the policy tells the supervisor to do. Requests go by their numbers, and replicas by their indexes."""

from typing import NamedTuple

from ...contract.faults import FaultKind
from ..trust import Trust
from .isolation import RejectReason


class StartEngine(NamedTuple):
    replica: int
    trust: Trust


class StartStandby(NamedTuple):
    replica: int


class RetireEngine(NamedTuple):
    """Stop a working engine, for a reload or because it has grown. Its requests will be dispatched again."""

    replica: int
    requests: list[int]


class Dispatch(NamedTuple):
    request: int
    replica: int


class Withdraw(NamedTuple):
    """Take a request off a working engine. It will be dispatched again."""

    request: int
    replica: int


class Reject(NamedTuple):
    """End a request with an error. The policy has already forgotten it."""

    request: int
    replica: int | None  # where it was
    reason: RejectReason
    kind: FaultKind


class GiveUp(NamedTuple):
    """Every replica has used up its restart budget."""


Action = StartEngine | StartStandby | RetireEngine | Dispatch | Withdraw | Reject | GiveUp
