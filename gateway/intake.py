"""From an HTTP request to the guards' verdict: read the body, have it checked, fetch its images."""

import asyncio
import random
import time
from collections.abc import Callable

import msgspec
import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..contract.bounds import MAX_BODY_BYTES
from ..contract.checks import Answered, Check, Checked, NeedsImages, Route
from ..contract.errors import Code, Refusal
from .admission import Ticket, weight_of
from .service import Service

_STALL_TIMEOUT_S = 60.0
_SLOWEST_BYTES_PER_S = 1000
_FETCHES_AT_ONCE = 4
_MAX_LOGGED_FIELDS = 256

log = structlog.get_logger()


class Intake:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._seeds = random.Random(service.settings.seed)
        self._logged_fields: set[str] = set()

    async def check(
        self, request: web.Request, route: Route, ticket: Ticket, arrived_at: float
    ) -> Checked | Answered:
        service = self._service
        async with service.queueing(arrived_at):
            await service.wait_until_open()
        body = await read_body(request, ticket.weigh)
        assert service.supervisor.baseline is not None
        # 53 bits, so that JavaScript can send it back.
        task = Check(route, body, service.supervisor.baseline.capacity, self._seeds.getrandbits(53))
        async with service.queueing(arrived_at):
            answer = await service.guards.ask(task)
            if isinstance(answer, NeedsImages):
                fetched = await self._fetch(answer.params_by_url, ticket)
                answer = await service.guards.ask(msgspec.structs.replace(task, fetched=fetched))
        assert not isinstance(answer, NeedsImages)
        if isinstance(answer, Checked):
            ticket.weigh(weight_of(answer))
            self._log_once(answer.unknown_fields)
        return answer

    async def _fetch(self, params_by_url: dict[str, str], ticket: Ticket) -> dict[str, bytes]:
        fetched: dict[str, bytes] = {}
        turns = asyncio.Semaphore(_FETCHES_AT_ONCE)

        async def fetch(url: str, param: str) -> None:
            async with turns:
                fetched[url] = await self._service.fetcher.fetch(url, param)
                ticket.weigh(ticket.num_bytes + len(fetched[url]))

        try:
            async with asyncio.TaskGroup() as group:
                for url, param in params_by_url.items():
                    group.create_task(fetch(url, param))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return fetched

    def _log_once(self, fields: tuple[str, ...]) -> None:
        for name in fields:
            if name not in self._logged_fields and len(self._logged_fields) < _MAX_LOGGED_FIELDS:
                self._logged_fields.add(name)
                log.warning("unknown field ignored", field=name)


async def read_body(request: web.Request, weigh: Callable[[int], None] = lambda num_bytes: None) -> bytes:
    """Counted as it comes, since a compressed or chunked body does not say how large it is."""
    _refuse_if_too_large(request.content_length or 0)
    parts, num_bytes, began_at = [], 0, time.monotonic()
    try:
        while not request.content.at_eof():
            lag_s = max(0, time.monotonic() - began_at - num_bytes / _SLOWEST_BYTES_PER_S)
            async with asyncio.timeout(_STALL_TIMEOUT_S - lag_s):
                parts.append(await request.content.readany())
            num_bytes += len(parts[-1])
            _refuse_if_too_large(num_bytes)
            weigh(num_bytes)
    except TimeoutError:
        message = f"The body stalled for {_STALL_TIMEOUT_S:g} s; check its Content-Length and the network."
        raise Refusal(Code.INVALID_VALUE, message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The body does not match its Content-Encoding or Transfer-Encoding header; correct either."
        raise Refusal(Code.INVALID_VALUE, message) from None
    return b"".join(parts)


def _refuse_if_too_large(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise Refusal(
            Code.REQUEST_TOO_LARGE,
            f"The body has {num_bytes} bytes or more, and the limit is {MAX_BODY_BYTES}. "
            "Send fewer or smaller images.",
        )
