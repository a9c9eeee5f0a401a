"""Stored responses, with their items and events.

A write to an unfinished response counts only if this server still has it. So another server, or another
handler, can cancel or delete a response directly, and the writer finds out before it sends anything more.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from ...contract.bounds import MAX_BODY_BYTES
from ...contract.checks import NeedsItems
from ...contract.errors import Code, Refusal, shown
from ...contract.responses import Item
from .database import Database, size_of
from .schema import Progress, StoredRequest

_PAGE_BYTES = 2**18  # of events that are read at once
_EXPIRED_AT_ONCE = 256
_OWNED = "responses.owner = :owner AND responses.created_at > :oldest"


class Batch(NamedTuple):
    """Consecutive events, as they are sent."""

    start: int
    stop: int
    events: bytes
    heartbeat: bytes = b""

    def events_from(self, number: int) -> bytes:
        num_skipped = min(number, self.stop) - self.start
        return self.events.split(b"\n\n", num_skipped)[-1] if num_skipped > 0 else self.events


class NewResponse(NamedTuple):
    id: str
    owner: str
    created_at: float
    body: bytes
    items: list[Item]


class Resumption(NamedTuple):
    """What a background response needs besides, so that any server can finish it."""

    request_id: str
    fingerprint: str
    request: StoredRequest
    opening: Batch


class Found(NamedTuple):
    is_background: bool
    is_finished: bool
    body: bytes


class Unfinished(NamedTuple):
    id: str
    created_at: float
    server: int | None
    num_deaths: int
    request_id: str | None  # these two are None unless it is a background response
    fingerprint: str | None


class Committed(NamedTuple):
    """What there is of an unfinished background response."""

    body: bytes
    request: StoredRequest
    progress: Progress
    num_events: int
    batches: Iterator[bytes]  # of events, read as they are needed


class _Outcome(msgspec.Struct):
    status: str = ""


class ResponseStore:
    def __init__(self, database: Database, server: int, max_bytes: int, max_age_s: float) -> None:
        self._database = database
        self._server = server
        self._max_bytes = max_bytes
        self._max_age_s = max_age_s

    async def create(self, new: NewResponse, resumption: Resumption | None = None) -> None:
        def work(db: Connection) -> None:
            db.execute(
                "INSERT INTO responses VALUES (?, ?, ?, ?, FALSE, ?, 0, ?)",
                (new.id, new.owner, new.created_at, bool(resumption), self._server, new.body),
            )
            _add_items(db, new.id, new.items, is_output=False)
            if resumption:
                request_id, fingerprint, request, opening = resumption
                row = new.id, request_id, fingerprint, msgspec.msgpack.encode(request)
                db.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", row)
                _add_batch(db, new.id, opening, Progress())
            self._make_room(db, new.id)

        await self._database.write(work)

    async def append(
        self, response_id: str, batch: Batch, progress: Progress, body: bytes | None, *, is_cleared: bool
    ) -> bool:
        """`is_cleared` says that it has just made real progress. False if this server no longer has it."""

        def work(db: Connection) -> bool:
            if not self._has(db, response_id):
                return False
            _add_batch(db, response_id, batch, progress)
            if body:
                db.execute("UPDATE responses SET body = ? WHERE id = ?", (body, response_id))
            if is_cleared:
                db.execute("UPDATE responses SET num_deaths = 0 WHERE id = ?", (response_id,))
            self._make_room(db, response_id)
            return True

        return await self._database.write(work)

    def finish(
        self, response_id: str, body: bytes, output: list[Item], batch: Batch | None = None
    ) -> asyncio.Future[bool]:
        def work(db: Connection) -> bool:
            if not self._has(db, response_id):
                return False
            _add_items(db, response_id, output, is_output=True)
            _finish(db, response_id, body, batch)
            self._make_room(db, response_id)
            return True

        return self._database.write(work)

    async def abandon(self, response_id: str, end: Callable[[bytes, int], tuple[bytes, Batch]]) -> None:
        """Ends it, whichever server has it. `end` is given its body and its number of events."""

        def work(db: Connection) -> None:
            query = "SELECT body, is_background FROM responses WHERE id = ? AND NOT is_finished"
            if row := db.execute(query, (response_id,)).fetchone():
                body, batch = end(row[0], _last_batch(db, response_id).stop)
                _finish(db, response_id, body, batch if row[1] else None)

        await self._database.write(work)

    async def cancel(
        self, response_id: str, end: Callable[[Committed], tuple[bytes, list[Item], Batch]]
    ) -> None:
        """Ends a background response, whichever server has it. `end` gives its body, output and ending."""

        def work(db: Connection) -> None:
            query = "SELECT body FROM responses WHERE id = ? AND NOT is_finished"
            if row := db.execute(query, (response_id,)).fetchone():
                query = "SELECT events FROM batches WHERE response_id = ? ORDER BY stop, rowid"
                batches = (events for (events,) in db.execute(query, (response_id,)))
                body, output, batch = end(Committed(row[0], *_load(db, response_id), batches))
                _add_items(db, response_id, output, is_output=True)
                _finish(db, response_id, body, batch)

        await self._database.write(work)

    async def delete(self, response_id: str, owner: str) -> None:
        def work(db: Connection) -> None:
            self._find(db, response_id, owner)
            db.execute("DELETE FROM responses WHERE id = ?", (response_id,))

        await self._database.write(work)

    async def expire(self) -> None:
        query = "SELECT id FROM responses WHERE created_at <= ? LIMIT ?"
        limits = time.time() - self._max_age_s, _EXPIRED_AT_ONCE
        while expired := await self._database.read(lambda db: db.execute(query, limits).fetchall()):
            await self._database.write(
                lambda db: db.executemany("DELETE FROM responses WHERE id = ?", expired).rowcount
            )

    async def find(self, response_id: str, owner: str) -> Found:
        return await self._database.read(lambda db: self._find(db, response_id, owner))

    async def read_events(self, response_id: str, start: int) -> tuple[Batch, bool]:
        """Some of the events from `start` on, and whether there will never be more than these."""

        def work(db: Connection) -> tuple[Batch, bool]:
            row = db.execute("SELECT is_finished FROM responses WHERE id = ?", (response_id,)).fetchone()
            if row is None:
                raise _not_found(response_id)
            last, events, stop = _last_batch(db, response_id), bytearray(), start
            query = (
                "SELECT start, stop, events FROM batches WHERE response_id = ? AND stop > ? "
                "ORDER BY stop, rowid"
            )
            for batch in (Batch(*each) for each in db.execute(query, (response_id, start))):
                events += batch.events_from(start)
                stop = batch.stop
                if len(events) >= _PAGE_BYTES:
                    break
            return Batch(start, stop, bytes(events), last.heartbeat), bool(row[0]) and stop >= last.stop

        return await self._database.read(work)

    async def list_input(
        self, response_id: str, owner: str, after: str | None, limit: int, *, is_ascending: bool
    ) -> list[Item]:
        def work(db: Connection) -> list[Item]:
            self._find(db, response_id, owner)
            position = -1 if is_ascending else 2**62
            if after is not None:
                query = "SELECT position FROM items WHERE response_id = ? AND id = ?"
                if (row := db.execute(query, (response_id, after)).fetchone()) is None:
                    message = f"after is {shown(after)}, which is no item of this response; give a last_id."
                    raise Refusal(Code.INVALID_VALUE, message, "after")
                (position,) = row
            comparison, order = (">", "ASC") if is_ascending else ("<", "DESC")
            query = (
                "SELECT id, body FROM items WHERE response_id = ? AND NOT is_output "
                f"AND position {comparison} ? ORDER BY position {order} LIMIT ?"
            )
            return [Item(*row) for row in db.execute(query, (response_id, position, limit))]

        return await self._database.read(work)

    async def read_items(self, owner: str, needs: NeedsItems) -> dict[str, list[bytes]]:
        def work(db: Connection) -> dict[str, list[bytes]]:
            found = (
                {needs.response_id: self._conversation(db, needs.response_id, owner)}
                if needs.response_id
                else {}
            )
            num_bytes = sum(len(item) for items in found.values() for item in items)
            for item_id, param in needs.params_by_item_id.items():
                found[item_id] = [self._item(db, item_id, owner, param)]
                if (num_bytes := num_bytes + len(found[item_id][0])) > MAX_BODY_BYTES:
                    break
            if num_bytes > MAX_BODY_BYTES:
                message = (
                    f"The stored items come to over {MAX_BODY_BYTES} bytes. Start a shorter conversation."
                )
                raise Refusal(Code.REQUEST_TOO_LARGE, message, "input")
            return found

        return await self._database.read(work)

    async def unfinished(self) -> list[Unfinished]:
        query = (
            "SELECT id, created_at, server, num_deaths, request_id, fingerprint FROM responses "
            "LEFT JOIN requests ON response_id = id WHERE NOT is_finished ORDER BY created_at"
        )
        return await self._database.read(lambda db: [Unfinished(*row) for row in db.execute(query)])

    async def release(self, server: int, *, has_died: bool) -> None:
        """Leaves that server's unfinished responses to any other."""
        query = (
            "UPDATE responses SET server = NULL, num_deaths = num_deaths + ? "
            "WHERE NOT is_finished AND server = ?"
        )
        await self._database.write(lambda db: db.execute(query, (has_died, server)).rowcount)

    async def claim(self, response_id: str) -> bool:
        query = (
            "UPDATE responses SET server = ?1 WHERE id = ?2 AND NOT is_finished AND ifnull(server, ?1) = ?1"
        )
        return bool(
            await self._database.write(lambda db: db.execute(query, (self._server, response_id)).rowcount)
        )

    async def load(self, response_id: str) -> tuple[StoredRequest, Progress, int]:
        """A background response's request, all its tokens, and its number of events."""
        return await self._database.read(lambda db: _load(db, response_id))

    def _has(self, db: Connection, response_id: str) -> bool:
        query = "SELECT 1 FROM responses WHERE id = ? AND server = ? AND NOT is_finished"
        return bool(db.execute(query, (response_id, self._server)).fetchone())

    def _readable(self, stored_id: str, owner: str) -> dict[str, object]:
        return {"id": stored_id, "owner": owner, "oldest": time.time() - self._max_age_s}

    def _find(self, db: Connection, response_id: str, owner: str) -> Found:
        query = f"SELECT is_background, is_finished, body FROM responses WHERE id = :id AND {_OWNED}"
        if (row := db.execute(query, self._readable(response_id, owner)).fetchone()) is None:
            raise _not_found(response_id)
        return Found(*row)

    def _conversation(self, db: Connection, response_id: str, owner: str) -> list[bytes]:
        param = "previous_response_id"
        try:
            found = self._find(db, response_id, owner)
        except Refusal as refusal:
            message = f"{refusal.problem.message} Send the whole conversation as input."
            raise Refusal(Code.PREVIOUS_RESPONSE_NOT_FOUND, message, param) from None
        if not found.is_finished:
            message = f"{param} names a response that has not finished. Wait for its end, or cancel it."
            raise Refusal(Code.INVALID_VALUE, message, param)
        if msgspec.json.decode(found.body, type=_Outcome).status == "failed":
            message = (
                f"{param} names a response that failed, so its output may be missing. "
                "Name the one before it, or send the whole conversation as input."
            )
            raise Refusal(Code.INVALID_VALUE, message, param)
        query = "SELECT body FROM items WHERE response_id = ? ORDER BY position"
        return [body for (body,) in db.execute(query, (response_id,))]

    def _item(self, db: Connection, item_id: str, owner: str, param: str) -> bytes:
        query = (
            "SELECT items.body FROM items JOIN responses ON responses.id = response_id "
            f"WHERE items.id = :id AND {_OWNED} ORDER BY items.rowid LIMIT 1"
        )
        if (row := db.execute(query, self._readable(item_id, owner)).fetchone()) is None:
            message = (
                f"{param} is {shown(item_id)}, but no such item is stored for this key. Send the item itself."
            )
            raise Refusal(Code.RESPONSE_NOT_FOUND, message, param)
        return bytes(row[0])

    def _make_room(self, db: Connection, spared_id: str) -> None:
        """Those that finished first go first. If that is not enough, the refusal brings them back."""
        query = (
            "DELETE FROM responses WHERE id = "
            "(SELECT id FROM responses WHERE is_finished AND id != ? ORDER BY rowid LIMIT 1)"
        )
        while size_of(db) > self._max_bytes:
            if not db.execute(query, (spared_id,)).rowcount:
                raise StoreFull(
                    Code.STORE_UNAVAILABLE,
                    f"The unfinished responses would take over {self._max_bytes} bytes of the store. "
                    'Send "store": false, try again later, or raise --store-max-bytes.',
                    "store",
                )


class StoreFull(Refusal):
    """The store is at its own bound, while its disk may have room."""


def _not_found(response_id: str) -> Refusal:
    message = (
        f"No response {shown(response_id)} is stored for this key. It may have been deleted, have expired, "
        "or have been lost in a restart without --state-dir."
    )
    return Refusal(Code.RESPONSE_NOT_FOUND, message)


def _add_items(db: Connection, response_id: str, items: list[Item], *, is_output: bool) -> None:
    (start,) = db.execute("SELECT count(*) FROM items WHERE response_id = ?", (response_id,)).fetchone()
    rows = ((response_id, place, item.id, is_output, item.json) for place, item in enumerate(items, start))
    db.executemany("INSERT INTO items VALUES (?, ?, ?, ?, ?)", rows)


def _add_batch(db: Connection, response_id: str, batch: Batch, progress: Progress) -> None:
    row = (
        response_id,
        batch.start,
        batch.stop,
        msgspec.msgpack.encode(progress),
        batch.heartbeat if batch.events else b"",  # else it is unchanged, and it may be large
        batch.events,
    )
    db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", row)


def _load(db: Connection, response_id: str) -> tuple[StoredRequest, Progress, int]:
    row = db.execute("SELECT request FROM requests WHERE response_id = ?", (response_id,)).fetchone()
    if row is None:
        raise _not_found(response_id)
    whole = Progress()
    query = "SELECT progress FROM batches WHERE response_id = ? ORDER BY stop, rowid"
    for (data,) in db.execute(query, (response_id,)):
        part = msgspec.msgpack.decode(data, type=Progress)
        whole.token_ids += part.token_ids
        whole.scores += part.scores
        whole.num_cached_tokens, whole.checksum = part.num_cached_tokens, part.checksum
    return msgspec.msgpack.decode(row[0], type=StoredRequest), whole, _last_batch(db, response_id).stop


def _last_batch(db: Connection, response_id: str) -> Batch:
    """The last one that has events, without them."""
    query = (
        "SELECT stop, stop, x'', heartbeat FROM batches WHERE response_id = ? AND start < stop "
        "ORDER BY stop DESC LIMIT 1"
    )
    return Batch(*(db.execute(query, (response_id,)).fetchone() or (0, 0, b"")))


def _finish(db: Connection, response_id: str, body: bytes, batch: Batch | None) -> None:
    # A new rowid puts it last for eviction, or one that ran long would go before its caller could read it.
    query = (
        "UPDATE responses SET is_finished = TRUE, body = ?, rowid = (SELECT max(rowid) + 1 FROM responses) "
        "WHERE id = ?"
    )
    db.execute(query, (body, response_id))
    db.execute("DELETE FROM requests WHERE response_id = ?", (response_id,))
    if batch:
        _add_batch(db, response_id, batch, Progress())
