"""Convicted requests, which are refused at the door for a while."""

import time
from collections import OrderedDict

import msgspec

from ...contract.errors import Code, Problem
from ...contract.faults import FaultKind

QUARANTINE_S = 600.0
_MAX_ENTRIES = 1024


class Conviction(msgspec.Struct, frozen=True):
    fingerprint: str
    request_id: str
    kind: FaultKind
    cause: str
    expires_at: float

    @property
    def problem(self) -> Problem:
        return Problem(
            Code.REQUEST_QUARANTINED,
            f"This request fails on a healthy engine even when it runs alone ({self.kind}: {self.cause}). "
            f"It is refused for {max(1, round(self.expires_at - time.time()))} s; change it, and give the "
            f"operator the request id {self.request_id}.",
        )


class Quarantine:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, Conviction] = OrderedDict()

    @property
    def entries(self) -> list[Conviction]:
        return [entry for entry in self._entries.values() if entry.expires_at > time.time()]

    def add(self, fingerprint: str, request_id: str, kind: FaultKind, cause: str) -> Conviction:
        self._entries.pop(fingerprint, None)
        self._entries[fingerprint] = Conviction(
            fingerprint, request_id, kind, cause, time.time() + QUARANTINE_S
        )
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)
        return self._entries[fingerprint]

    def find(self, fingerprint: str) -> Conviction | None:
        entry = self._entries.get(fingerprint)
        return entry if entry and entry.expires_at > time.time() else None

    def clear(self) -> None:
        self._entries.clear()
