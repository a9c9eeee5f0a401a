"""What every request passes on its way in and out: an id, CORS, the key, errors, the log."""

import asyncio
import contextlib
import hashlib
import hmac
import re
import uuid
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from ...contract.errors import Code, Problem, Refusal, shown
from ...guards.apis.spec import Dialect
from ..apis import APIS
from ..apis.api import Encoder
from ..apis.messages import ANTHROPIC
from ..apis.openai import OPENAI
from ..replies.reply import Reply
from ..service import Service
from .events import EventStream
from .request_log import RECORD, RequestRecord
from .responses import error_response

REQUEST_ID = web.RequestKey("request_id", str)
HEADERS = web.RequestKey("headers", dict[str, str])  # for the response, whichever it turns out to be
OWNER = web.RequestKey("owner", str)  # of what the request stores: a hash of its API key, or ""
REPLY = web.RequestKey("reply", Reply)
STREAM = web.RequestKey("stream", EventStream)
ENCODER = web.RequestKey[Encoder]("encoder")  # of the stream

# These need no API key.
_OPEN_PATHS = {"/health", "/health/live", "/health/ready", "/metrics", "/ping", "/version"}
_DIALECTS = {api.path: api.dialect for api in APIS}
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Middleware:
    def __init__(self, service: Service, page_paths: Iterable[str]) -> None:
        self._open_paths = {*_OPEN_PATHS, *page_paths}
        # Probes, scrapes and the status page ask all day, so only their errors are logged.
        self._polled_paths = self._open_paths - {"/version"} | {"/status"}
        self._metrics = service.metrics
        self._logs_errors_only = service.settings.disable_log_requests
        self._keys = [_as_bytes(key) for key in service.settings.api_key]
        self._owners = ["", *(hashlib.sha256(key).hexdigest() for key in self._keys)]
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
            request.pop(ENCODER, None)  # an idle connection keeps its last request
            errors_only = self._logs_errors_only or request.path in self._polled_paths
            record.write(request.get(REPLY), errors_only=errors_only)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(request.get(HEADERS, {}))
        if record := request.get(RECORD):
            record.status = response.status

    async def _answer(
        self, request: web.Request, handler: Handler, record: RequestRecord
    ) -> web.StreamResponse:
        try:
            record.key = self._authenticate(request)
            request[OWNER] = self._owners[record.key or 0]
            return await handler(request)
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

    def _authenticate(self, request: web.Request) -> int | None:
        """The position of the caller's key in --api-key, counted from 1."""
        if not self._keys or request.path in self._open_paths:
            return None
        headers = dialect_of(request).key_headers
        for header in headers:
            if (given := header.key_in(request.headers.get(header.name, ""))) is not None:
                matches = [hmac.compare_digest(_as_bytes(given), key) for key in self._keys]
                if any(matches):
                    return 1 + matches.index(True)
        raise Refusal(Code.INVALID_API_KEY, f"The API key is missing or wrong. Send the header {headers[0]}.")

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
            response = error_response(problem, dialect_of(request))
            if request.content.exception():
                # Nothing more can be read from this connection, so neither end should try.
                request.content.feed_eof()
                response.force_close()
            return response
        with contextlib.suppress(ConnectionError):
            await stream.send(request.pop(ENCODER).failure(problem), is_last=True)
        return stream.response


def dialect_of(request: web.Request) -> Dialect:
    """A path below an API's own has that API's dialect, even if there is no such route."""
    root = "/".join(request.path.split("/", 3)[:3])
    if root == "/v1/models" and any(name in request.headers for name in ("x-api-key", "anthropic-version")):
        return ANTHROPIC  # both vendors have this route
    return _DIALECTS.get(request.path) or _DIALECTS.get(root, OPENAI)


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
