"""Poison requests, which for a while are refused before they reach an engine."""

import time

import msgspec
from cachetools import TTLCache

from ...contract.errors import Code, Problem
from ...contract.faults import FaultKind

QUARANTINE_S = 600.0
_MAX_ENTRIES = 1024


class QuarantineEntry(msgspec.Struct, frozen=True):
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
        # On the wall clock, since /status shows when each entry expires.
        self._entries: TTLCache[str, QuarantineEntry] = TTLCache(_MAX_ENTRIES, QUARANTINE_S, time.time)

    @property
    def entries(self) -> list[QuarantineEntry]:
        with self._entries.timer:  # holds the cache's clock, so that no entry expires while they are read
            return list(self._entries.values())

    def add(self, fingerprint: str, request_id: str, kind: FaultKind, cause: str) -> QuarantineEntry:
        entry = QuarantineEntry(fingerprint, request_id, kind, cause, time.time() + QUARANTINE_S)
        self._entries[fingerprint] = entry
        return entry

    def find(self, fingerprint: str) -> QuarantineEntry | None:
        return self._entries.get(fingerprint)

    def clear(self) -> None:
        self._entries.clear()
