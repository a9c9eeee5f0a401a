"""SQLite on a thread of its own. The writes that wait while one commit runs share the next."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import structlog

from ...contract.errors import Code, Problem, Refusal, StartupError
from . import schema

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]

_BUSY_TIMEOUT_S = 10.0  # for the other server's commit, during a hand-over
_MAX_LOG_BYTES = 2**24  # to which the write-ahead log is cut back

log = structlog.get_logger()


class Database:
    """Its queue is bounded by its callers, each of which waits for its work and has a reservation."""

    def __init__(self, path: Path | None, on_size: Callable[[int], None]) -> None:
        """With no path it is in memory. `on_size` is told its size after each commit."""
        self._on_size = on_size
        self._thread = ThreadPoolExecutor(1, "store")
        self._writes: list[tuple[Work[Any], asyncio.Future[Any]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._is_failing = False
        if path:
            schema.check_file(path)
        try:
            self._connection = sqlite3.connect(
                path or ":memory:", _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            schema.prepare(self._connection)
            self._connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; "
                "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; "
                f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}"
            )
        except sqlite3.Error as error:
            raise StartupError(f"{path} cannot be opened ({error}); check its disk's free space.") from error

    async def read(self, work: Work[Result]) -> Result:
        def in_one_snapshot() -> Result:
            with self._connection:
                self._connection.execute("BEGIN")
                return work(self._connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, in_one_snapshot)
        except sqlite3.Error as error:
            message = f"The store cannot be read ({error}). Tell the operator."
            raise Refusal(Code.STORE_UNAVAILABLE, message) from None

    def write(self, work: Work[Result]) -> asyncio.Future[Result]:
        """The work is done even if nobody waits for it. If it raises, nothing of it is kept."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())  # marks an error as seen
        self._writes.append((work, future))
        self._writer = self._writer or asyncio.create_task(self._write_all())
        return future

    async def close(self) -> None:
        if self._writer:
            await self._writer
        await asyncio.get_running_loop().run_in_executor(self._thread, self._connection.close)
        self._thread.shutdown()

    async def _write_all(self) -> None:
        loop = asyncio.get_running_loop()
        while self._writes:
            writes, self._writes = self._writes, []
            try:
                outcomes, size = await loop.run_in_executor(
                    self._thread, self._commit, [work for work, _ in writes]
                )
                self._on_size(size)
                self._is_failing = False
            except sqlite3.Error as error:
                outcomes = [Refusal.of(self._failure(error)) for _ in writes]
            for (_, future), outcome in zip(writes, outcomes, strict=True):
                if not future.cancelled():
                    (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        self._writer = None

    def _commit(self, works: list[Work[Any]]) -> tuple[list[Any], int]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            return [self._attempt(work) for work in works], size_of(self._connection)

    def _attempt(self, work: Work[Result]) -> Result | Exception:
        """Only an error of the database itself fails the other writes too."""
        self._connection.execute("SAVEPOINT work")
        try:
            outcome: Result | Exception = work(self._connection)
        except sqlite3.Error:
            raise
        except Exception as error:
            self._connection.execute("ROLLBACK TO work")
            outcome = error
        self._connection.execute("RELEASE work")
        return outcome

    def _failure(self, error: sqlite3.Error) -> Problem:
        if not self._is_failing:
            log.error("store cannot be written", reason=str(error))
        self._is_failing = True
        message = (
            f"The store cannot be written ({error}); its disk may be full. "
            'Send "store": false, or ask the operator to free space.'
        )
        return Problem(Code.STORE_UNAVAILABLE, message, "store")


def size_of(connection: sqlite3.Connection) -> int:
    """The bytes in use."""
    num_pages, num_free, page_size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((num_pages - num_free) * page_size)
