"""From an HTTP request to the guards' verdict: read the body, have it checked, fetch its images."""

import asyncio
import io
import random

import msgspec
import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..contract.bounds import MAX_BODY_BYTES
from ..contract.checks import Answered, Check, Checked, NeedsImages, Route
from ..contract.errors import Code, Refusal
from .http.request_log import RECORD
from .pacing import LoopPacer
from .requests.admission import Reservation
from .requests.queueing import QueueClock
from .requests.sizes import COPIES_TO_SEND, size_of_frame, size_of_images, size_of_jobs
from .service import Service

_STALL_TIMEOUT_S = 60.0
_SLOWEST_BYTES_PER_S = 1000
_FETCHES_AT_ONCE = 4
_MAX_LOGGED_FIELDS = 256

log = structlog.get_logger()


class RequestChecker:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._seeds = random.Random(service.settings.seed)
        self._logged_fields: set[str] = set()

    async def check(
        self, request: web.Request, route: Route, reservation: Reservation, clock: QueueClock
    ) -> Checked | Answered:
        answer = await self._ask_guards(request, route, reservation, clock)
        reservation.hold("body", 0)
        reservation.hold("downloads", 0)
        if isinstance(answer, Checked):
            reservation.hold("answer", 0)
            reservation.hold("images", size_of_images(answer))
            reservation.hold("jobs", size_of_jobs(answer))
            self._log_once(answer.unknown_fields)
        else:
            reservation.hold("answer", len(answer.body))
        return answer

    async def _ask_guards(
        self, request: web.Request, route: Route, reservation: Reservation, clock: QueueClock
    ) -> Checked | Answered:
        service = self._service
        service.refuse_if_draining()
        service.admission.require_slot()  # spares the caller an upload in vain
        body = await read_body(request, reservation, service.pacer)
        request[RECORD].note_body(body)
        reservation.take_slot()
        await service.wait_until_open(clock)
        assert service.supervisor.baseline is not None
        # 53 bits, so that JavaScript can send it back.
        task = Check(route, body, service.supervisor.baseline.capacity, self._seeds.getrandbits(53))
        answer = await self._ask(task, reservation, clock)
        if isinstance(answer, NeedsImages):
            fetched = await self._fetch(answer.params_by_url, reservation)
            answer = await self._ask(msgspec.structs.replace(task, fetched=fetched), reservation, clock)
        assert not isinstance(answer, NeedsImages)
        return answer

    async def _ask(
        self, task: Check, reservation: Reservation, clock: QueueClock
    ) -> Checked | Answered | NeedsImages:
        async with self._service.queueing("its checks", clock):
            return await self._service.guards.ask(
                task, lambda num_bytes: reservation.hold("answer", size_of_frame(num_bytes))
            )

    async def _fetch(self, params_by_url: dict[str, str], reservation: Reservation) -> dict[str, bytes]:
        fetched: dict[str, bytes] = {}
        turns = asyncio.Semaphore(_FETCHES_AT_ONCE)
        num_bytes = 0

        def on_size(num_more_bytes: int) -> None:
            nonlocal num_bytes
            num_bytes += num_more_bytes
            reservation.hold("downloads", COPIES_TO_SEND * num_bytes)

        async def fetch(url: str, param: str) -> None:
            async with turns:
                fetched[url] = await self._service.fetcher.fetch(url, param, on_size)

        try:
            async with asyncio.TaskGroup() as group:
                for url, param in params_by_url.items():
                    group.create_task(fetch(url, param))
        except ExceptionGroup as errors:
            # A cycle of exceptions would keep the body and the downloads until the next collection.
            fetched.clear()
            first = errors.exceptions[0]
            raise (Refusal.of(first.problem) if isinstance(first, Refusal) else first) from None
        return fetched

    def _log_once(self, fields: tuple[str, ...]) -> None:
        for key in fields:
            name = key if key.isascii() and key.isidentifier() else "(no plain name)"  # it may be prompt text
            if name not in self._logged_fields and len(self._logged_fields) < _MAX_LOGGED_FIELDS:
                self._logged_fields.add(name)
                log.warning("unknown field ignored", field=name)


async def read_body(request: web.Request, reservation: Reservation, pacer: LoopPacer | None = None) -> bytes:
    """Counted as it comes, since a compressed or chunked body does not say how large it is."""
    _refuse_if_too_large(request.content_length or 0)
    loop = asyncio.get_running_loop()
    try:
        with io.BytesIO() as body:  # which gives up its bytes without a copy
            async with reservation.waiting_for_caller(_STALL_TIMEOUT_S) as timeout:
                while chunk := await request.content.readany():
                    _refuse_if_too_large(body.tell() + len(chunk))
                    reservation.hold("body", COPIES_TO_SEND * (body.tell() + len(chunk)))
                    body.write(chunk)
                    if not request.content.at_eof():
                        # Each byte earns a little time, so that a trickle runs out of it like a silence.
                        earned_until = (timeout.when() or 0) + len(chunk) / _SLOWEST_BYTES_PER_S
                        timeout.reschedule(min(earned_until, loop.time() + _STALL_TIMEOUT_S))
                        # Many fast uploads at once, or a compressed one, would leave the loop no rest.
                        await (pacer.pause() if pacer else asyncio.sleep(0))
            return body.getvalue()
    except TimeoutError:
        reservation.refuse_if_evicted()
        message = f"The body stalled for {_STALL_TIMEOUT_S:g} s; check its Content-Length and the network."
        raise Refusal(Code.INVALID_VALUE, message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The body does not match its Content-Encoding or Transfer-Encoding header; correct either."
        raise Refusal(Code.INVALID_VALUE, message) from None


def _refuse_if_too_large(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise Refusal(
            Code.REQUEST_TOO_LARGE,
            f"The body has {num_bytes} bytes or more, and the limit is {MAX_BODY_BYTES}. "
            "Send fewer or smaller images.",
        )
