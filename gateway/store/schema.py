"""The stored format. A change needs a new version, a migration, and a file in tests/stored/."""

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from ...contract.errors import StartupError
from ...contract.jobs import Score

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"Srgt")

_TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE model (digest TEXT NOT NULL, name TEXT NOT NULL);
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,            -- a hash of the API key that made it
    created_at REAL NOT NULL,
    is_background INTEGER NOT NULL,
    is_finished INTEGER NOT NULL,
    server INTEGER,                 -- the server that works on it, if any
    num_deaths INTEGER NOT NULL,    -- of its servers, since it last made real progress
    body BLOB NOT NULL              -- JSON, as the API gives it
);
CREATE INDEX responses_by_age ON responses (created_at);
CREATE INDEX unfinished_responses ON responses (created_at) WHERE NOT is_finished;
CREATE TABLE items (
    response_id TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    is_output INTEGER NOT NULL,
    body BLOB NOT NULL,             -- JSON
    PRIMARY KEY (response_id, position)
);
CREATE INDEX items_by_id ON items (id);
CREATE TABLE requests (             -- of unfinished background responses
    response_id TEXT PRIMARY KEY REFERENCES responses ON DELETE CASCADE,
    request_id TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    request BLOB NOT NULL           -- a StoredRequest, as msgpack
);
CREATE TABLE batches (              -- of the events of background responses
    response_id TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
    start INTEGER NOT NULL,         -- the first event's sequence number
    stop INTEGER NOT NULL,
    progress BLOB NOT NULL,         -- a Progress, as msgpack
    heartbeat BLOB NOT NULL,        -- the event that keeps a stream alive after these events, if any
    events BLOB NOT NULL            -- as they are sent
);
CREATE INDEX batches_in_order ON batches (response_id, stop);
CREATE TABLE evidence (
    key TEXT PRIMARY KEY,
    saved_at REAL NOT NULL,
    body BLOB NOT NULL              -- an Evidence, as msgpack
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class StoredRequest(msgspec.Struct, frozen=True):
    """The request as it came, so that the next server's own guards can make its job again."""

    body: bytes
    fallback_seed: int
    fetched: dict[str, bytes]
    items: dict[str, list[bytes]] | None
    prompt_ids: list[int]
    deadline: float | None  # on the wall clock


class Progress(msgspec.Struct, omit_defaults=True):
    """The tokens behind some events."""

    token_ids: list[int] = []
    scores: list[Score] = []
    num_cached_tokens: int = 0
    checksum: int = 0  # of all events so far


def prepare(connection: sqlite3.Connection) -> None:
    if not connection.execute("PRAGMA user_version").fetchone()[0]:
        connection.executescript(_TABLES)


def check_file(path: Path) -> None:
    """Reads all of it without writing to it. Raises StartupError unless it is empty or a sound store."""
    way_out = "It has not been changed. Move the folder away, or give another --state-dir."
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            application_id, version, num_tables = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if application_id != _APPLICATION_ID and (num_tables or version):
                raise StartupError(f"{path} is another program's database. {way_out}")
            if version > VERSION:
                raise StartupError(
                    f"{path} has format version {version}, and this release reads up to {VERSION}. "
                    "It has not been changed. Upgrade Selfright, or give another --state-dir."
                )
            (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError as error:
        raise StartupError(f"{path} cannot be opened ({error}); check its disk's free space.") from error
    except sqlite3.DatabaseError as error:
        finding = str(error)
    if finding != "ok":
        raise StartupError(f"{path} is damaged ({' '.join(finding.split())}). {way_out}")
