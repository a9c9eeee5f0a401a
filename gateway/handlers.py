"""The routes that go through the guards. `generate` follows one request from its body to its response."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager

from aiohttp import web

from ..contract.checks import Answered, Checked, Route
from ..contract.errors import Code, Refusal, shown
from .apis.api import BodyEncoder, Encoder
from .checking import ReadItems, RequestChecker
from .http.events import EventStream
from .http.middleware import ENCODER, HEADERS, REPLY, REQUEST_ID, STREAM
from .http.request_log import RECORD
from .http.responses import deliver, deliver_in_pieces
from .http.uploads import read_body
from .replies.choice import Delta
from .replies.reply import Reply, submit
from .requests.admission import Reservation
from .requests.queueing import QueueClock
from .service import Service

TIMEOUT_HEADER = "X-Selfright-Timeout"


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.checker = RequestChecker(service)

    async def answer(self, route: Route, request: web.Request) -> web.Response:
        """For a route that needs no engine."""
        with self._service.admission.enter() as reservation:
            answered = await self._check(route, request, reservation, self._service.queue_clock())
            assert isinstance(answered, Answered)
            reservation.release_slot()
            return await deliver(request, reservation, answered.body)

    async def generate(
        self,
        route: Route,
        encoder_type: type[BodyEncoder],
        request: web.Request,
        read_items: ReadItems | None = None,
    ) -> web.StreamResponse:
        service, clock = self._service, self._service.queue_clock()
        with service.admission.enter() as reservation, ExitStack() as cleanup:
            async with self.deadline(request):
                reply = request[REPLY] = await self._submit(route, request, reservation, clock, read_items)
                cleanup.callback(reply.close)  # also if the caller hangs up, which cancels this handler
                cursor = cleanup.enter_context(reply.open_cursor())
                model = cursor.options.adapter or service.settings.model_names[0]
                encoder = encoder_type(request[REQUEST_ID], model, cursor)
                if cursor.options.stream:
                    assert isinstance(encoder, Encoder)
                    response = await _stream(request, reservation, reply.read(cursor, clock), encoder)
                else:
                    async for _ in reply.read(cursor, clock):
                        pass  # the cursor keeps what it reads
            if not cursor.options.stream:
                response = await deliver_in_pieces(request, reservation, encoder.whole(), service.pacer)
            reply.record_success()
            return response

    async def _submit(
        self,
        route: Route,
        request: web.Request,
        reservation: Reservation,
        clock: QueueClock,
        read_items: ReadItems | None,
    ) -> Reply:
        arrived_at = time.monotonic()
        checked = await self._check(route, request, reservation, clock, read_items)
        assert isinstance(checked, Checked)
        request[HEADERS]["X-Selfright-Seed"] = str(checked.jobs[0].seed)
        return submit(self._service, request[REQUEST_ID], checked, reservation, arrived_at)

    async def _check(
        self,
        route: Route,
        request: web.Request,
        reservation: Reservation,
        clock: QueueClock,
        read_items: ReadItems | None = None,
    ) -> Checked | Answered:
        body = await self.receive(request, reservation)
        return await self.checker.check(route, body, reservation, clock, read_items)

    async def receive(self, request: web.Request, reservation: Reservation) -> bytes:
        """Reads the body, and takes a slot in the queue."""
        self._service.refuse_if_draining()
        self._service.admission.require_slot()  # a full server says so before the upload, not after it
        body = await read_body(request, reservation, self._service.pacer)
        request[RECORD].note_body(body)
        reservation.take_slot()
        return body

    def time_limit(self, request: web.Request) -> tuple[float | None, str]:
        """In seconds, and the flag or header that sets it."""
        limits = [
            (self._service.settings.request_timeout, "--request-timeout"),
            (_asked_s(request), TIMEOUT_HEADER),
        ]
        return min(((s, name) for s, name in limits if s), default=(None, ""))

    @asynccontextmanager
    async def deadline(self, request: web.Request) -> AsyncIterator[None]:
        limit_s, source = self.time_limit(request)
        try:
            async with asyncio.timeout(limit_s and request[RECORD].arrived_at + limit_s - time.monotonic()):
                yield
        except TimeoutError:
            message = f"The request took more than {limit_s:g} s. Ask for fewer tokens, or raise {source}."
            raise Refusal(Code.REQUEST_TIMEOUT, message) from None


async def _stream(
    request: web.Request,
    reservation: Reservation,
    updates: AsyncGenerator[list[Delta], None],
    encoder: Encoder,
) -> web.StreamResponse:
    stream = request[STREAM] = EventStream(request, reservation)
    request[ENCODER] = encoder
    async with aclosing(updates):
        async for deltas in updates:
            opening = [] if stream.is_open else encoder.opening()
            await stream.send(opening + [event for delta in deltas for event in encoder.events(delta)])
    await stream.send(encoder.closing(), is_last=True)
    return stream.response


def _asked_s(request: web.Request) -> float | None:
    if (text := request.headers.get(TIMEOUT_HEADER)) is None:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e7:
        message = (
            f"{TIMEOUT_HEADER} is {shown(text)}, but it must be a positive number of seconds, such as 30."
        )
        raise Refusal(Code.INVALID_VALUE, message, TIMEOUT_HEADER)
    return seconds
