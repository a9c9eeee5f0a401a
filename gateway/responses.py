"""JSON responses, and a problem as OpenAI's clients expect it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from ..contract.errors import HTTP_STATUS, Problem

_STALL_TIMEOUT_S = 120.0
_SLOWEST_BYTES_PER_S = 50_000
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(document: object, status: int = 200) -> web.Response:
    body = document if isinstance(document, bytes) else msgspec.json.encode(document)
    headers = _HEADERS_OF_STATUS.get(status)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_document(problem: Problem) -> dict[str, object]:
    status = HTTP_STATUS[problem.code]
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}


def error_response(problem: Problem) -> web.Response:
    return json_response(error_document(problem), HTTP_STATUS[problem.code])


async def deliver(request: web.Request, response: web.Response) -> None:
    """Left to aiohttp, a large body would be written with no bound, and unseen by a drain."""
    async with bounded_write(request, response.content_length or 0):
        await response.prepare(request)
        await response.write_eof()


@asynccontextmanager
async def bounded_write(request: web.Request, num_bytes: int) -> AsyncIterator[None]:
    """Raises ConnectionError if the caller has stopped reading."""
    try:
        async with asyncio.timeout(_STALL_TIMEOUT_S + num_bytes / _SLOWEST_BYTES_PER_S):
            yield
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None
