"""The supervisor's evidence against requests, kept for the next server."""

import time
from sqlite3 import Connection

import msgspec

from ...supervisor.evidence import EVIDENCE_S, Evidence
from .database import Database


class EvidenceStore:
    """Writes only what changed here, so that two servers in a hand-over keep each other's evidence."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._saved: dict[str, Evidence] = {}

    async def load_new(self) -> list[Evidence]:
        query, oldest = "SELECT key, body FROM evidence WHERE saved_at > ?", time.time() - EVIDENCE_S
        rows = await self._database.read(lambda db: db.execute(query, (oldest,)).fetchall())
        new = {
            key: msgspec.msgpack.decode(body, type=Evidence) for key, body in rows if key not in self._saved
        }
        self._saved |= new
        return list(new.values())

    async def save(self, evidence: list[Evidence]) -> None:
        saved, current = self._saved, {f"{type(each).__name__}/{each.fingerprint}": each for each in evidence}

        def work(db: Connection) -> None:
            now = time.time()
            db.execute("DELETE FROM evidence WHERE saved_at <= ?", (now - EVIDENCE_S,))
            db.executemany(
                "DELETE FROM evidence WHERE key = ?", ((key,) for key in saved.keys() - current.keys())
            )
            changed = (
                (key, now, msgspec.msgpack.encode(each))
                for key, each in current.items()
                if saved.get(key) != each
            )
            db.executemany("REPLACE INTO evidence VALUES (?, ?, ?)", changed)

        if current != saved:
            await self._database.write(work)
            self._saved = current
