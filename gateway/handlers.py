"""The routes that go through the guards. `generate` is one request's whole life."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager

from aiohttp import web

from ..contract.checks import Answered, Checked, Route
from ..contract.errors import Code, Refusal, shown
from .apis import ChatEncoder, CompletionEncoder, Encoder
from .checking import RequestChecker
from .http.events import EventStream
from .http.middleware import HEADERS, REPLY, REQUEST_ID, STREAM
from .http.responses import deliver, deliver_in_pieces
from .replies.reply import Reply
from .requests.admission import Reservation
from .requests.queueing import QueueClock
from .requests.sizes import OutputMeter
from .service import Service

TIMEOUT_HEADER = "X-Selfright-Timeout"


class Generation:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._checker = RequestChecker(service)

    async def answer(self, route: Route, request: web.Request) -> web.Response:
        """For a route that needs no engine."""
        with self._service.admission.enter() as reservation:
            answered = await self._checker.check(request, route, reservation, self._service.queue_clock())
            assert isinstance(answered, Answered)
            reservation.release_slot()
            return await deliver(request, reservation, answered.body)

    async def generate(self, route: Route, request: web.Request) -> web.StreamResponse:
        service, clock = self._service, self._service.queue_clock()
        with service.admission.enter() as reservation, ExitStack() as cleanup:
            async with self._deadline(request):
                reply = request[REPLY] = await self._submit(route, request, reservation, clock)
                cleanup.callback(reply.close)
                cleanup.callback(service.supervisor.end, reply.flight)  # a caller who hangs up cancels this
                wire = self._wire(route, request, reply)
                if reply.options.stream:
                    return await _stream(request, reservation, reply, wire, clock)
                async for _ in reply.deltas(clock):
                    pass  # the readers keep what they read
            return await deliver_in_pieces(request, reservation, wire.whole(), service.pacer)

    async def _submit(
        self, route: Route, request: web.Request, reservation: Reservation, clock: QueueClock
    ) -> Reply:
        arrived_at = time.monotonic()
        checked = await self._checker.check(request, route, reservation, clock)
        assert isinstance(checked, Checked)
        request[HEADERS]["X-Selfright-Seed"] = str(checked.jobs[0].seed)
        meter = OutputMeter(reservation, checked.jobs)

        def on_end() -> None:
            reservation.release_slot()  # so that a slow reader keeps nobody out
            reservation.hold("images", 0)

        flight = self._service.supervisor.submit(request[REQUEST_ID], checked, on_end, meter.add_output)
        return Reply(self._service, flight, checked.options, meter, arrived_at)

    def _wire(self, route: Route, request: web.Request, reply: Reply) -> Encoder:
        kind, model = (
            ChatEncoder if route == "chat" else CompletionEncoder,
            self._service.settings.model_names[0],
        )
        return kind(request[REQUEST_ID], model, reply, reply.options, self._service.card.vocabulary)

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


async def _stream(
    request: web.Request, reservation: Reservation, reply: Reply, wire: Encoder, clock: QueueClock
) -> web.StreamResponse:
    stream = request[STREAM] = EventStream(request, reservation)
    async with aclosing(reply.deltas(clock)) as updates:
        async for deltas in updates:
            opening = [] if stream.is_open else wire.opening_chunks()
            await stream.send(opening + [chunk for delta in deltas for chunk in wire.chunks(delta)])
    await stream.send(wire.closing_chunks(), is_last=True)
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
