"""The responses that this server works on, and those that other servers have left unfinished.

A server's death counts against each background response that it was running, until that response makes real
progress. Those with two deaths are resumed one at a time, so that one that kills servers fails alone.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial

import msgspec
import structlog

from ...contract.errors import Code, Problem, Refusal, StartupError
from ...contract.faults import FaultKind
from ...contract.model import ModelCard
from ...contract.responses import Item
from ..apis.documents import encode
from ..apis.responses.cancelling import RestoredOutput
from ..apis.responses.encoder import usage_of
from ..apis.responses.ending import ending_fields, last_events
from ..http.request_log import fields_of_reply, loggable
from ..service import Service
from ..store.responses import Batch, Committed, StoreFull, Unfinished
from ..store.store import Store
from .background import BackgroundRun, NoLongerOurs
from .resuming import Resumer

_DEATHS_TO_ISOLATE = 2
_DEATHS_TO_QUARANTINE = 5
_LOOK_INTERVAL_S = 0.25  # for what another server has left, and for new evidence
_LOOK_INTERVAL_IN_MEMORY_S = 10.0
_EXPIRY_INTERVAL_S = 10.0
_RETRY_S = 2.0  # after a response could not go on for lack of room

log = structlog.get_logger()


class Keeper:
    def __init__(self, service: Service, store: Store) -> None:
        self.store = store
        self.runs: dict[str, BackgroundRun] = {}
        self._service = service
        self._resumer = Resumer(service, store.responses)
        self._held: set[str] = set()  # the unfinished responses that some task here is seeing to
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._suspect_id: str | None = None  # the one that was resumed alone
        self._retry_at = self._expire_at = 0.0

    async def prepare(self, card: ModelCard) -> None:
        """Before any request is taken. Raises StartupError if the store is another model's."""
        await self.store.check_model(card)
        try:
            self._service.supervisor.restore(await self.store.evidence.load_new())
        except (Refusal, msgspec.DecodeError) as error:
            raise StartupError(
                f"The store in --state-dir is damaged ({error}); move the folder away."
            ) from error

    async def run(self) -> None:
        """Until cancelled. The responses go on until the supervisor stops."""
        while True:
            for chore in (self._save_evidence, self._expire, self._take_over):
                try:
                    await chore()
                except Refusal:
                    pass  # there is no room now, and the next look tries again
                except Exception as error:  # one bad record must not stop the server at every start
                    log.error("store upkeep failed", exc_info=error)
                    await asyncio.sleep(_EXPIRY_INTERVAL_S)
            await asyncio.sleep(_LOOK_INTERVAL_S if self.store.is_durable else _LOOK_INTERVAL_IN_MEMORY_S)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(Refusal):
            await self.store.responses.release(self.store.server, has_died=False)
            await self._save_evidence()
        await self.store.close()

    @contextlib.contextmanager
    def holding(self, response_id: str) -> Iterator[None]:
        """An unfinished response of this server that nothing holds is taken for abandoned."""
        self._held.add(response_id)
        try:
            yield
        finally:
            self._held.discard(response_id)

    def start(self, run: BackgroundRun, deadline: float | None, cleanup: ExitStack) -> None:
        """The response has been stored. `cleanup` frees what it holds, and now belongs to the keeper."""
        self.runs[run.encoder.response_id] = run
        self._spawn(run.encoder.response_id, partial(self._complete, run, deadline), cleanup)

    def latest(self, response_id: str) -> tuple[Batch, asyncio.Event] | tuple[None, None]:
        """If it runs here: its last committed events, and what is set when there are more."""
        run = self.runs.get(response_id)
        return (run.last_batch, run.has_news) if run else (None, None)

    async def cancel(self, response_id: str) -> None:
        if run := self.runs.get(response_id):
            run.reply.cancel()
            await asyncio.wait([self._tasks[response_id]])
        # It may be another server's, or wait to be resumed.
        await self.store.responses.cancel(response_id, _cancelled)

    def _spawn(self, response_id: str, work: Callable[[], Awaitable[None]], cleanup: ExitStack) -> None:
        async def see_to_it() -> None:
            with cleanup:
                try:
                    await self._end_on_failure(response_id, work)
                except Refusal:
                    self._retry_at = time.monotonic() + _RETRY_S  # from its last commit
                finally:
                    del self._tasks[response_id]
                    if run := self.runs.pop(response_id, None):
                        run.wake_readers()

        self._tasks[response_id] = asyncio.create_task(see_to_it())

    async def _end_on_failure(self, response_id: str, work: Callable[[], Awaitable[None]]) -> None:
        """Raises Refusal if the response should be tried again, here or by the next server."""
        try:
            await work()
        except NoLongerOurs:
            pass
        except Refusal as refusal:
            if self._is_passing(refusal):
                raise
            await self._abandon(response_id, refusal.problem)
        except Exception as error:
            log.error("background response failed", response_id=response_id, exc_info=error)
            message = f"The server failed; its log has response {response_id}."
            await self._abandon(response_id, Problem(Code.INTERNAL_ERROR, message))

    def _is_passing(self, refusal: Refusal) -> bool:
        """Whether the cause is a full disk or this server's stop, and not the response."""
        is_disk = refusal.problem.code == Code.STORE_UNAVAILABLE and not isinstance(refusal, StoreFull)
        return self.store.is_durable and (is_disk or not self._service.supervisor.is_running)

    async def _complete(self, run: BackgroundRun, deadline: float | None) -> None:
        problem = None
        try:
            await run.generate(deadline)
        except Refusal as refusal:
            if self._is_passing(refusal):
                raise
            problem = refusal.problem
        await run.finish(problem)
        if run.encoder.status in ("completed", "incomplete"):
            run.reply.record_success()
        if problem or not self._service.settings.disable_log_requests:
            fields: dict[str, object] = {
                "request_id": run.reply.request_id,
                "response_id": run.encoder.response_id,
                "outcome": run.encoder.status,
                "code": problem and problem.code.value,
            }
            write = log.warning if problem else log.info
            write("background response ended", **loggable(fields | fields_of_reply(run.reply)))

    async def _abandon(self, response_id: str, problem: Problem) -> None:
        """Fails a response from the outside, which leaves it without output."""

        def end(body: bytes, num_events: int) -> tuple[bytes, Batch]:
            response = msgspec.json.decode(body) | ending_fields("failed", problem)
            events = last_events(response, num_events, problem)
            return encode(response), Batch(num_events, num_events + len(events), b"".join(events))

        await self.store.responses.abandon(response_id, end)
        log.warning("response abandoned", response_id=response_id, code=problem.code.value)

    async def _take_over(self) -> None:
        if self._service.state == "draining" or time.monotonic() < self._retry_at:
            return
        store, rows = self.store, await self.store.responses.unfinished()
        if dead := {row.server for row in rows if row.server and not store.is_alive(row.server)}:
            for server in dead:
                await store.responses.release(server, has_died=True)
            rows = await store.responses.unfinished()
        waiting = []
        for row in [row for row in rows if row.server in (None, store.server) and row.id not in self._held]:
            if problem := self._reason_to_fail(row):
                await self._abandon(row.id, problem)
            else:
                waiting.append(row)
        if waiting and not self._is_trying_suspect():
            self._service.supervisor.restore(await store.evidence.load_new())
            if suspects := [row for row in waiting if row.num_deaths >= _DEATHS_TO_ISOLATE]:
                waiting = [min(suspects, key=lambda row: row.num_deaths)]
                self._suspect_id = waiting[0].id
            for row in waiting:
                self._resume(row)

    def _reason_to_fail(self, row: Unfinished) -> Problem | None:
        if row.fingerprint is None or row.request_id is None:
            if row.server is not None:  # this server, which is done with it
                message = "The store had no room for this response's output. Send the request again."
                return Problem(Code.STORE_UNAVAILABLE, message)
            message = 'The server stopped during this response. Send it again, or use "background": true.'
            return Problem(Code.ENGINE_UNAVAILABLE, message)
        if row.num_deaths < _DEATHS_TO_QUARANTINE:
            return None
        cause = f"the server died {row.num_deaths} times while it ran this request"
        return self._service.supervisor.quarantine(row.fingerprint, row.request_id, FaultKind.KILLED, cause)

    def _is_trying_suspect(self) -> bool:
        run = self.runs.get(self._suspect_id or "")
        return self._suspect_id in self._held and not (run and run.has_progressed)

    def _resume(self, row: Unfinished) -> None:
        """Raises Refusal if the server has no room for it yet."""
        with ExitStack() as stack:
            reservation = stack.enter_context(self._service.admission.enter())
            reservation.take_slot()
            reservation.leave_out_of_drain()
            stack.enter_context(self.holding(row.id))
            cleanup = stack.pop_all()

        async def resume() -> None:
            if not (resumed := await self._resumer.resume(row, reservation, cleanup)):
                self._retry_at = time.monotonic() + _RETRY_S
                return
            self.runs[row.id], deadline = resumed
            await self._complete(self.runs[row.id], deadline)

        self._spawn(row.id, resume, cleanup)

    async def _expire(self) -> None:
        if time.monotonic() >= self._expire_at:
            self._expire_at = time.monotonic() + _EXPIRY_INTERVAL_S
            await self.store.responses.expire()

    async def _save_evidence(self) -> None:
        if self.store.is_durable:
            await self.store.evidence.save(self._service.supervisor.evidence())


def _cancelled(committed: Committed) -> tuple[bytes, list[Item], Batch]:
    restored, progress, start = RestoredOutput(committed.batches), committed.progress, committed.num_events
    usage = usage_of(
        len(committed.request.prompt_ids),
        progress.num_cached_tokens,
        len(progress.token_ids),
        restored.num_reasoning_tokens,
    )
    response, output, events = restored.cancel(msgspec.json.decode(committed.body) | {"usage": usage}, start)
    return encode(response), output, Batch(start, start + len(events), b"".join(events))
