"""What every request passes on its way in and out: an id, CORS, the key, one shape for errors, the log."""

import asyncio
import contextlib
import hmac
import re
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler

from ...contract.errors import Code, Problem, Refusal, shown
from ..monitoring import page
from ..monitoring.phases import Phases
from ..replies.reply import Reply
from ..service import Service
from .events import EventStream
from .request_log import RECORD, RequestRecord
from .responses import error_document, error_response

REQUEST_ID = web.RequestKey("request_id", str)
HEADERS = web.RequestKey("headers", dict[str, str])  # for the response, whichever it turns out to be
REPLY = web.RequestKey("reply", Reply)
STREAM = web.RequestKey("stream", EventStream)

_OPEN_PATHS = {"/health", "/health/live", "/health/ready", "/metrics", "/ping", "/version", *page.PATHS}
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Middleware:
    def __init__(self, service: Service) -> None:
        self._metrics = service.metrics
        self._logs_errors_only = service.settings.disable_log_requests
        self._keys = [_as_bytes(key) for key in service.settings.api_key]
        self._origins = service.settings.allowed_origins

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given_id = request.headers.get("X-Request-Id", "")
        request_id = request[REQUEST_ID] = given_id if _SAFE_ID.fullmatch(given_id) else uuid.uuid4().hex
        request[HEADERS] = {"X-Request-Id": request_id} | self._cors_headers(request)
        if request.method == "OPTIONS" and "Access-Control-Allow-Origin" in request[HEADERS]:
            return _preflight(request)
        record = request[RECORD] = RequestRecord(request_id, request.method, request.path, request.remote)
        try:
            response = await self._answer(request, handler, record)
            record.status = response.status
            return response
        finally:
            record.write(request.get(REPLY), errors_only=self._logs_errors_only)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(request.get(HEADERS, {}))
        if record := request.get(RECORD):
            record.status = response.status

    async def _answer(
        self, request: web.Request, handler: Handler, record: RequestRecord
    ) -> web.StreamResponse:
        try:
            record.key = self._authenticate(request)
            response = await handler(request)
            if reply := request.get(REPLY):
                self._measure(reply)
            return response
        except Refusal as refusal:
            record.problem = refusal.problem
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            record.problem = _routing_problem(request, error)
        except (asyncio.CancelledError, ConnectionError) as error:
            record.has_hung_up = True
            raise asyncio.CancelledError from error
        except Exception as error:
            message = f"The server failed; its log has request {record.request_id}."
            record.problem, record.bug = Problem(Code.INTERNAL_ERROR, message), error
        return await self._refuse(request, record.problem)

    def _measure(self, reply: Reply) -> None:
        metrics, phases = self._metrics, Phases.of(reply.flight.timeline)
        metrics.latency.observe(time.monotonic() - reply.arrived_at)
        metrics.queue_time.observe(phases.queue_s)
        metrics.prefill_time.observe(phases.prefill_s)
        metrics.decode_time.observe(phases.decode_s)
        metrics.prompt_length.observe(reply.num_prompt_tokens)
        metrics.reply_length.observe(reply.num_completion_tokens)
        if (num_decoded := max(choice.num_tokens for choice in reply.choices) - 1) > 0:
            metrics.time_per_token.observe(phases.decode_s / num_decoded)

    def _authenticate(self, request: web.Request) -> int | None:
        """The place of the caller's key in --api-key, from 1."""
        if not self._keys or request.path in _OPEN_PATHS:
            return None
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = [hmac.compare_digest(_as_bytes(given.strip()), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
            raise Refusal(Code.INVALID_API_KEY, message)
        return 1 + matches.index(True)

    def _cors_headers(self, request: web.Request) -> dict[str, str]:
        if not self._origins:
            return {}
        origin = "*" if "*" in self._origins else request.headers.get("Origin")
        if origin is None or origin not in self._origins:
            return {"Vary": "Origin"}
        exposed = "X-Request-Id, X-Selfright-Seed, Retry-After"
        return {
            "Vary": "Origin",
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": exposed,
        }

    async def _refuse(self, request: web.Request, problem: Problem) -> web.StreamResponse:
        self._metrics.rejections[problem.code].inc()
        stream: EventStream | None = request.get(STREAM)
        if stream is None and request[RECORD].status:
            raise asyncio.CancelledError  # half a body has gone out, and only a closed connection can say so
        if stream is None or not stream.is_open:
            response = error_response(problem)
            if request.content.exception():
                # Nothing more can be read from this connection, so neither end should try.
                request.content.feed_eof()
                response.force_close()
            return response
        with contextlib.suppress(ConnectionError):
            await stream.send([error_document(problem)], is_last=True)
        return stream.response


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": ", ".join(_SAFE_ID.findall(asked)),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def _routing_problem(request: web.Request, error: web.HTTPException) -> Problem:
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = request[HEADERS]["Allow"] = ", ".join(sorted(error.allowed_methods))
        return Problem(
            Code.METHOD_NOT_ALLOWED, f"{shown(request.path)} takes {allowed}, not {request.method}."
        )
    message = f"There is no route {shown(request.path)}. A client's base URL ends in /v1; see /openapi.json."
    return Problem(Code.ROUTE_NOT_FOUND, message)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
