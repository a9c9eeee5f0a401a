"""One background response while this server works on it. Readers see only what has been committed."""

import asyncio
import time
from contextlib import aclosing

import msgspec

from ...contract.errors import Code, Problem, Refusal
from ...contract.faults import LONG_RUN_STEPS
from ..apis.documents import encode
from ..apis.responses.encoder import ResponseEncoder
from ..replies.choice import Delta
from ..replies.cursor import Cursor
from ..replies.reply import Reply
from ..requests.admission import Reservation
from ..service import Service
from ..store.responses import Batch, ResponseStore
from ..store.schema import Progress

_COMMIT_INTERVAL_S = 0.25  # each commit takes processor time from an engine that runs on the CPU
_TIMER_ERROR_S = 0.05
_BATCH_BYTES = 2**17


class BackgroundRun:
    def __init__(
        self,
        service: Service,
        store: ResponseStore,
        reply: Reply,
        cursor: Cursor,
        encoder: ResponseEncoder,
        reservation: Reservation,
    ) -> None:
        self.reply = reply
        self.encoder = encoder
        self.has_progressed = False  # it has run long enough to show that it harms no server
        self.has_news = asyncio.Event()  # replaced by a new one each time it is set
        self._store = store
        self._cursor = cursor
        self._reservation = reservation
        self._clock = service.queue_clock()
        self._events = bytearray()  # these two have not been committed yet
        self._progress = Progress()
        self._status = encoder.status  # as committed
        self._num_new_tokens = 0
        opening = encoder.opening()
        self.last_batch = Batch(0, len(opening), b"".join(opening), encoder.heartbeat())

    async def catch_up(self, progress: Progress, num_events: int) -> None:
        """Reads the tokens that an earlier server committed, whose events must come out the same."""
        if progress.token_ids:
            async with aclosing(self.reply.read(self._cursor, self._clock)) as updates:
                async for deltas in updates:
                    for delta in deltas:
                        self.encoder.events(delta)
                    if deltas and self._cursor.num_completion_tokens >= len(progress.token_ids):
                        break
            if (self.encoder.num_events, self.encoder.checksum) != (num_events, progress.checksum):
                message = (
                    "The server that took over reads this response's tokens differently, so it cannot go on. "
                    "Send the request again."
                )
                raise Refusal(Code.ENGINE_UNAVAILABLE, message)
        self._status = self.encoder.status
        self.last_batch = Batch(num_events, num_events, b"", self.encoder.heartbeat())

    async def generate(self, deadline: float | None) -> None:
        """Until the reply ends. Raises Refusal if it or a commit fails, and NoLongerOurs."""
        # A timeout could interrupt a commit, after which nobody would know which events are stored.
        timer = deadline and asyncio.get_running_loop().call_later(deadline - time.time(), self.reply.cancel)
        try:
            await self._read_and_commit()
        finally:
            if timer:
                timer.cancel()
        if self._cursor.unfinished and deadline and time.time() > deadline - _TIMER_ERROR_S:
            message = (
                "The response took longer than its time limit. Ask for fewer tokens, or raise the limit."
            )
            raise Refusal(Code.REQUEST_TIMEOUT, message)

    async def finish(self, problem: Problem | None) -> None:
        self.reply.cancel()
        self._events += b"".join([*self.encoder.end_output(problem), *self.encoder.end(problem)])
        body = encode(self.encoder.whole())
        await self._store.finish(self.encoder.response_id, body, self.encoder.output, self._cut_batch())

    def wake_readers(self) -> None:
        self.has_news.set()
        self.has_news = asyncio.Event()

    async def _read_and_commit(self) -> None:
        job = self._cursor.readers[0].job_state.job
        async with aclosing(self.reply.read(self._cursor, self._clock)) as updates:
            async for deltas in updates:
                for delta in deltas:
                    self._add(delta)
                has_read_all = self._cursor.num_completion_tokens == len(job.output_ids)
                # The last token is committed with the ending, or the next server would run past it.
                may_commit = deltas and self._progress.token_ids and self._cursor.unfinished
                if may_commit and (has_read_all or len(self._events) > _BATCH_BYTES):
                    await self._commit()
                    if has_read_all:
                        # Waiting for a multiple of the interval lets all responses share one commit.
                        await self.reply.wait_for_end(-time.monotonic() % _COMMIT_INTERVAL_S)

    def _add(self, delta: Delta) -> None:
        if delta.tokens or delta.finish_reason:  # each reader keeps its own stream alive
            self._events += b"".join(self.encoder.events(delta))
            self._progress.token_ids += (token.id for token in delta.tokens)
            self._progress.scores += (token.score for token in delta.tokens if token.score)
            self._num_new_tokens += len(delta.tokens)

    async def _commit(self) -> None:
        encoder, batch = self.encoder, self._cut_batch()
        progress = msgspec.structs.replace(
            self._progress, num_cached_tokens=self._cursor.num_cached_tokens, checksum=encoder.checksum
        )
        self._progress = Progress()
        body = encode(encoder.begun()) if encoder.status != self._status else None
        is_cleared = self._num_new_tokens >= LONG_RUN_STEPS and not self.has_progressed
        try:
            self._reservation.hold(
                "events", encoder.num_bytes + len(batch.events) + len(self.last_batch.events)
            )
            is_ours = await self._store.append(
                encoder.response_id, batch, progress, body, is_cleared=is_cleared
            )
        except Refusal:
            self._events[:0] = batch.events  # so that the ending, if there is one, leaves no gap
            raise
        if not is_ours:
            raise NoLongerOurs
        self.last_batch, self._status = batch, encoder.status
        self.has_progressed |= is_cleared
        self.wake_readers()

    def _cut_batch(self) -> Batch:
        events, self._events = bytes(self._events), bytearray()
        return Batch(self.last_batch.stop, self.encoder.num_events, events, self.encoder.heartbeat())


class NoLongerOurs(Exception):
    """The response was cancelled or deleted in the store."""
