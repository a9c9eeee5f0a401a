"""The routes that go through the guards. `generate` is one request's whole life."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from aiohttp import web

from ..contract.checks import Answered, Checked, ReplyOptions, Route
from ..contract.errors import Code, Refusal, shown
from ..supervisor.journal import Flight
from .admission import Ticket
from .events import EventStream
from .intake import Intake
from .middleware import HEADERS, REPLY, REQUEST_ID, STREAM
from .reply import Reply
from .responses import deliver, json_response
from .service import Service
from .wire import ChatWire, CompletionWire, Wire

TIMEOUT_HEADER = "X-Selfright-Timeout"
_MANY_SCORES = 1000


class Generation:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._intake = Intake(service)

    async def answer(self, route: Route, request: web.Request) -> web.Response:
        """For a route that needs no engine."""
        with self._service.admission.enter() as ticket:
            answered = await self._intake.check(request, route, ticket, time.monotonic())
        assert isinstance(answered, Answered)
        return json_response(answered.body)

    async def generate(self, route: Route, request: web.Request) -> web.StreamResponse:
        arrived_at = time.monotonic()
        with self._service.admission.enter() as ticket:
            async with self._deadline(request):
                flight, options = await self._submit(route, request, ticket, arrived_at)
                try:
                    reply = request[REPLY] = Reply(self._service, flight, options, arrived_at)
                    wire = self._wire(route, request, reply, options)
                    response = await (
                        _stream(request, reply, wire) if options.stream else _gather(reply, wire)
                    )
                finally:
                    self._service.supervisor.end(flight)  # a caller who hangs up cancels this handler
            if isinstance(response, web.Response):
                await deliver(request, response)
        return response

    async def _submit(
        self, route: Route, request: web.Request, ticket: Ticket, arrived_at: float
    ) -> tuple[Flight, ReplyOptions]:
        checked = await self._intake.check(request, route, ticket, arrived_at)
        assert isinstance(checked, Checked)
        request[HEADERS]["X-Selfright-Seed"] = str(checked.jobs[0].seed)
        return self._service.supervisor.submit(request[REQUEST_ID], checked, ticket.release), checked.options

    def _wire(self, route: Route, request: web.Request, reply: Reply, options: ReplyOptions) -> Wire:
        kind, model = ChatWire if route == "chat" else CompletionWire, self._service.settings.model_names[0]
        return kind(request[REQUEST_ID], model, reply, options, self._service.card.vocabulary)

    @asynccontextmanager
    async def _deadline(self, request: web.Request) -> AsyncIterator[None]:
        limits = [
            (self._service.settings.request_timeout, "--request-timeout"),
            (_asked_s(request), TIMEOUT_HEADER),
        ]
        limit_s, source = min(((s, name) for s, name in limits if s), default=(None, ""))
        try:
            async with asyncio.timeout(limit_s):
                yield
        except TimeoutError:
            message = f"The request took more than {limit_s:g} s. Ask for fewer tokens, or raise {source}."
            raise Refusal(Code.REQUEST_TIMEOUT, message) from None


async def _stream(request: web.Request, reply: Reply, wire: Wire) -> web.StreamResponse:
    stream = request[STREAM] = EventStream(request)
    async with aclosing(reply.deltas()) as updates:
        async for deltas in updates:
            opening = [] if stream.is_open else wire.opening_chunks()
            await stream.send(opening + [chunk for delta in deltas for chunk in wire.chunks(delta)])
    await stream.send(wire.closing_chunks(), is_last=True)
    return stream.response


async def _gather(reply: Reply, wire: Wire) -> web.StreamResponse:
    deltas = [delta async for deltas in reply.deltas() for delta in deltas]
    if reply.num_scores < _MANY_SCORES:
        return json_response(wire.whole(deltas))
    # Spelling them out can take seconds, for which streams and probes must not wait.
    return json_response(await asyncio.to_thread(wire.whole, deltas))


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
