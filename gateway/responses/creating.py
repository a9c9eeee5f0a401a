"""POST /v1/responses. A plain response is streamed as it is read; a background one is left to the keeper."""

import secrets
import time
from contextlib import ExitStack, aclosing
from functools import partial
from typing import NamedTuple

import structlog
from aiohttp import web

from ...contract.checks import Checked
from ...contract.errors import Problem, Refusal
from ...contract.responses import ResponseOptions
from ..apis import responses
from ..apis.documents import encode
from ..apis.responses.encoder import ResponseEncoder, split_options
from ..apis.responses.ending import DONE
from ..handlers import Handlers
from ..http.events import EventStream
from ..http.middleware import ENCODER, HEADERS, OWNER, REPLY, REQUEST_ID, STREAM
from ..http.responses import deliver
from ..replies.choice import Delta
from ..replies.cursor import Cursor
from ..replies.reply import Reply, submit
from ..requests.admission import Reservation
from ..requests.queueing import QueueClock
from ..requests.sizes import COPIES_TO_SEND, size_of_jobs
from ..service import Service
from ..store.responses import NewResponse, Resumption
from ..store.schema import StoredRequest
from .background import BackgroundRun
from .following import follow
from .keeper import Keeper

_QUIET_S = 10.0  # after which a stream gets a heartbeat, even though tokens come, as in a call held back
_MAX_LOGGED_TOOLS = 64

log = structlog.get_logger()


class _Started(NamedTuple):
    """A response that the engine has been given and, if it is to be stored, that has been stored."""

    reply: Reply
    cursor: Cursor
    encoder: ResponseEncoder
    is_stored: bool
    run: BackgroundRun | None


class Creator:
    def __init__(self, service: Service, handlers: Handlers, keeper: Keeper) -> None:
        self._service = service
        self._handlers = handlers
        self._keeper = keeper
        self._store = keeper.store.responses
        self._logged_tools: set[str] = set()

    async def create(self, request: web.Request) -> web.StreamResponse:
        service, clock = self._service, self._service.queue_clock()
        limit_s, _ = self._handlers.time_limit(request)
        deadline = limit_s and time.time() + limit_s
        with ExitStack() as cleanup:
            reservation = cleanup.enter_context(service.admission.enter())
            async with self._handlers.deadline(request):
                started = await self._start(request, reservation, clock, cleanup, deadline)
            if started.run is None:
                return await self._answer(request, started, reservation, clock)
            # A slow reader may be evicted, so the connection has a reservation apart from the response's.
            response_id = started.encoder.response_id
            body = None if started.cursor.options.stream else encode(started.encoder.begun())
            with service.admission.enter() as own_reservation:
                if self._keeper.store.is_durable:
                    reservation.leave_out_of_drain()
                self._keeper.start(started.run, deadline, cleanup.pop_all())
                del started  # a slow reader must not keep the finished reply in memory
                if body is None:
                    return await follow(service, self._keeper, request, own_reservation, response_id, 0)
                return await deliver(request, own_reservation, body)

    async def _start(
        self,
        request: web.Request,
        reservation: Reservation,
        clock: QueueClock,
        cleanup: ExitStack,
        deadline: float | None,
    ) -> _Started:
        service, checker, arrived_at = self._service, self._handlers.checker, time.monotonic()
        task = await checker.make_task(
            responses.API.name, await self._handlers.receive(request, reservation), clock
        )
        read_items = partial(self._store.read_items, request[OWNER])
        task, answer = await checker.check_task(task, reservation, clock, read_items)
        assert isinstance(answer, Checked)
        checked, options, items = split_options(answer)
        self._log_once(options)
        request[HEADERS]["X-Selfright-Seed"] = str(checked.jobs[0].seed)
        reply = submit(service, request[REQUEST_ID], checked, reservation, arrived_at)
        cleanup.callback(reply.close)
        cursor = cleanup.enter_context(reply.open_cursor())
        response_id, created_at, run = f"resp_{secrets.token_hex(24)}", time.time(), None
        encoder = ResponseEncoder(response_id, service.settings.model_names[0], cursor, options, created_at)
        if options.store:
            resumption = None
            if options.background:
                run = BackgroundRun(service, self._store, reply, cursor, encoder, reservation)
                stored = StoredRequest(
                    task.body,
                    task.fallback_seed,
                    task.fetched,
                    task.items,
                    checked.jobs[0].prompt_ids,
                    deadline,
                )
                resumption = Resumption(request[REQUEST_ID], checked.fingerprint, stored, run.last_batch)
            cleanup.enter_context(self._keeper.holding(response_id))
            reservation.hold("body", COPIES_TO_SEND * task.num_bytes)
            new = NewResponse(response_id, request[OWNER], created_at, encode(encoder.begun()), items)
            await self._store.create(new, resumption)
            reservation.hold("body", 0)
        reservation.hold("jobs", size_of_jobs(checked))  # without the items
        return _Started(reply, cursor, encoder, options.store, run)

    async def _answer(
        self, request: web.Request, started: _Started, reservation: Reservation, clock: QueueClock
    ) -> web.StreamResponse:
        reply, encoder = request[REPLY], request[ENCODER] = started.reply, started.encoder
        stream = None
        if started.cursor.options.stream:
            stream = request[STREAM] = EventStream(request, reservation)
        try:
            async with self._handlers.deadline(request):
                await _read(started, stream, reservation, clock)
        except BaseException as error:
            if started.is_stored:
                self._store_early_end(encoder, error.problem if isinstance(error, Refusal) else None)
            raise
        last_events = encoder.end_output()
        if started.is_stored:
            try:
                await self._store.finish(encoder.response_id, encode(encoder.whole()), encoder.output)
            except Refusal:
                encoder.note_not_stored()  # the answer is worth more to its caller than an error
        if stream:
            await stream.send([*last_events, *encoder.end(), DONE], is_last=True)
        response = stream.response if stream else await deliver(request, reservation, encode(encoder.whole()))
        reply.record_success()
        return response

    def _store_early_end(self, encoder: ResponseEncoder, problem: Problem | None) -> None:
        """It does not wait, since the handler may have been cancelled."""
        encoder.end_output(problem)
        self._store.finish(encoder.response_id, encode(encoder.whole()), encoder.output)

    def _log_once(self, options: ResponseOptions) -> None:
        for kind in options.hosted_tools:
            name = kind[:64] if kind.isascii() and kind.isidentifier() else "(no plain name)"
            if name not in self._logged_tools and len(self._logged_tools) < _MAX_LOGGED_TOOLS:
                self._logged_tools.add(name)
                log.warning("hosted tool left out", tool=name)


async def _read(
    started: _Started, stream: EventStream | None, reservation: Reservation, clock: QueueClock
) -> None:
    encoder, sent_at = started.encoder, 0.0
    async with aclosing(started.reply.read(started.cursor, clock)) as updates:
        async for deltas in updates:
            events = encoder.opening() if stream and not stream.is_open else []
            events += (event for delta in deltas for event in encoder.events(delta))
            reservation.hold("events", encoder.num_bytes)
            if stream and (events or time.monotonic() - sent_at > _QUIET_S):
                await stream.send(events or encoder.events(Delta(0)))
                sent_at = time.monotonic()
