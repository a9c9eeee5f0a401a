"""Poison requests, which for a while are refused before they reach an engine."""

import time

from cachetools import TLRUCache

from ...contract.errors import Code, Problem
from ...contract.faults import FaultKind
from ..evidence import EVIDENCE_S, Quarantined

_MAX_ENTRIES = 1024


def problem_of(entry: Quarantined) -> Problem:
    return Problem(
        Code.REQUEST_QUARANTINED,
        f"This request fails on a healthy engine even when it runs alone ({entry.kind}: {entry.cause}). "
        f"It is refused for {max(1, round(entry.expires_at - time.time()))} s; change it, and give the "
        f"operator the request id {entry.request_id}.",
    )


class Quarantine:
    def __init__(self) -> None:
        # On the wall clock, since /status shows when each entry expires.
        self._entries: TLRUCache[str, Quarantined] = TLRUCache(
            _MAX_ENTRIES, lambda _, entry, now: entry.expires_at, time.time
        )

    @property
    def entries(self) -> list[Quarantined]:
        with self._entries.timer:  # holds the cache's clock, so that no entry expires while they are read
            return list(self._entries.values())

    def add(self, fingerprint: str, request_id: str, kind: FaultKind, cause: str) -> Quarantined:
        entry = Quarantined(fingerprint, request_id, kind, cause, time.time() + EVIDENCE_S)
        self.restore(entry)
        return entry

    def restore(self, entry: Quarantined) -> None:
        self._entries[entry.fingerprint] = entry

    def find(self, fingerprint: str) -> Quarantined | None:
        return self._entries.get(fingerprint)

    def clear(self) -> None:
        self._entries.clear()
