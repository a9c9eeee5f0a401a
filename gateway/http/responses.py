"""JSON responses, written within bounds on memory and on how slowly the caller may read."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

import msgspec
from aiohttp import web

from ...contract.errors import HTTP_STATUS, Problem, Refusal
from ...guards.apis.spec import Dialect
from ..apis.documents import encode_in_pieces
from ..pacing import LoopPacer
from ..requests.admission import Reservation

_STALL_TIMEOUT_S = 120.0
_SLOWEST_BYTES_PER_S = 50_000
_SMALL_BYTES = 2**13  # a transport takes this much without a wait
_BUFFER_BYTES = 2**17
_SLICE_S = 0.002
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(document: object, status: int = 200) -> web.Response:
    body = document if isinstance(document, bytes) else msgspec.json.encode(document)
    headers = _HEADERS_OF_STATUS.get(status)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_response(problem: Problem, dialect: Dialect) -> web.Response:
    return json_response(dialect.error(problem).model_dump(), HTTP_STATUS[problem.code])


async def deliver(request: web.Request, reservation: Reservation, body: bytes) -> web.Response:
    """Writes it here, since aiohttp's own write has no timeout, and a drain would not wait for it."""
    response = json_response(body)
    is_backed_up = request.transport and request.transport.get_write_buffer_size()
    may_wait = is_backed_up or len(body) > _SMALL_BYTES
    async with bounded_write(request, reservation, len(body)) if may_wait else nullcontext():
        await response.prepare(request)
        await response.write_eof()
    response.body = None  # an idle connection keeps its last response
    return response


async def deliver_in_pieces(
    request: web.Request, reservation: Reservation, document: object, pacer: LoopPacer
) -> web.StreamResponse:
    """A large document is encoded only as fast as the caller reads it, and so has no Content-Length."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    buffer, pause_at = bytearray(), time.monotonic() + _SLICE_S
    for piece in encode_in_pieces(document):
        buffer += piece
        if len(buffer) >= _BUFFER_BYTES:
            async with bounded_write(request, reservation, len(buffer)):
                await response.prepare(request)
                await response.write(buffer)
            buffer = bytearray()
        if time.monotonic() > pause_at:
            await pacer.pause()
            pause_at = time.monotonic() + _SLICE_S
    if not response.prepared:
        return await deliver(request, reservation, bytes(buffer))
    async with bounded_write(request, reservation, len(buffer)):
        await response.write_eof(bytes(buffer))
    return response


@asynccontextmanager
async def bounded_write(
    request: web.Request, reservation: Reservation, num_bytes: int
) -> AsyncIterator[None]:
    """Raises ConnectionError if the caller has stopped reading, or if there is no room to wait for it."""
    transport = request.transport
    try:
        # The transport copies what the socket does not take at once.
        reservation.hold("unsent", 2 * num_bytes + (transport.get_write_buffer_size() if transport else 0))
        async with reservation.waiting_for_caller(_STALL_TIMEOUT_S + num_bytes / _SLOWEST_BYTES_PER_S):
            yield
    except (TimeoutError, Refusal) as error:
        if isinstance(error, Refusal) and not request.writer.output_size:
            raise  # nothing has been sent, so it can still be an HTTP status
        if transport:
            transport.abort()
        raise ConnectionResetError from None
