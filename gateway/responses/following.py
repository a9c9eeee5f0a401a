"""Streams a background response's events from any point: first those in the store, then the live ones."""

import asyncio
import contextlib
import time

from aiohttp import web

from ...contract.errors import Code, Refusal
from ..apis.responses.ending import DONE
from ..http.events import EventStream
from ..requests.admission import Reservation
from ..service import Service
from .keeper import Keeper

_KEEP_ALIVE_S = 15.0
_POLL_S = 0.1  # while it runs on another server, or waits to be resumed


async def follow(
    service: Service,
    keeper: Keeper,
    request: web.Request,
    reservation: Reservation,
    response_id: str,
    start: int,
) -> web.StreamResponse:
    """If this server cannot go on, the connection closes with no last event, and the caller asks again."""
    stream, sent_at = EventStream(request, reservation), 0.0
    while True:
        batch, has_news = keeper.latest(response_id)
        is_last = False
        if batch is None or batch.start > start:
            batch, is_last = await keeper.store.responses.read_events(response_id, start)
        events, start = batch.events_from(start), max(start, batch.stop)
        if is_last:
            await stream.send([events, DONE], is_last=True)
            return stream.response
        if events or not stream.is_open or time.monotonic() - sent_at >= _KEEP_ALIVE_S:
            await stream.send([events or (batch.heartbeat if stream.is_open else b"")])
            sent_at = time.monotonic()
        elif has_news:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(has_news.wait(), sent_at + _KEEP_ALIVE_S - time.monotonic())
        elif service.supervisor.is_running:
            await asyncio.sleep(_POLL_S)
        else:
            raise Refusal(Code.ENGINE_UNAVAILABLE, "The server is stopping. Ask the next one for the rest.")
