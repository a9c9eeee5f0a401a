"""From a request's body to the guards' answer.

A guard worker cannot reach the store and downloads nothing. It names the stored items or the image links
that it needs, and is asked again with them.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable

import msgspec
import structlog

from ..contract.checks import Answered, Check, Checked, NeedsImages, NeedsItems, Route
from ..contract.errors import Refusal
from .requests.admission import Reservation
from .requests.guard_pool import Answer
from .requests.queueing import QueueClock
from .requests.sizes import COPIES_TO_SEND, size_of_frame, size_of_images, size_of_jobs
from .service import Service

ReadItems = Callable[[NeedsItems], Awaitable[dict[str, list[bytes]]]]

_FETCHES_AT_ONCE = 4
_MAX_LOGGED_FIELDS = 256

log = structlog.get_logger()


class RequestChecker:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._seeds = random.Random(service.settings.seed)
        self._logged_fields: set[str] = set()

    async def check(
        self,
        route: Route,
        body: bytes,
        reservation: Reservation,
        clock: QueueClock,
        read_items: ReadItems | None = None,
    ) -> Checked | Answered:
        task = await self.make_task(route, body, clock)
        return (await self.check_task(task, reservation, clock, read_items))[1]

    async def make_task(self, route: Route, body: bytes, clock: QueueClock) -> Check:
        await self._service.wait_until_open(clock)
        # A seed of 53 bits survives being a JavaScript number.
        return Check(route, body, self._service.capacity, self._seeds.getrandbits(53))

    async def check_task(
        self, task: Check, reservation: Reservation, clock: QueueClock, read_items: ReadItems | None = None
    ) -> tuple[Check, Checked | Answered]:
        """Also returns the task, with its stored items and images. The reservation stops counting it."""
        answer = await self._ask(task, reservation, clock)
        if isinstance(answer, NeedsItems):
            assert read_items is not None
            task = msgspec.structs.replace(task, items=await read_items(answer))
            reservation.hold("body", COPIES_TO_SEND * task.num_bytes)
            answer = await self._ask(task, reservation, clock)
        if isinstance(answer, NeedsImages):
            task = msgspec.structs.replace(task, fetched=await self._fetch(answer.params_by_url, reservation))
            answer = await self._ask(task, reservation, clock)
        assert isinstance(answer, Checked | Answered)
        reservation.hold("body", 0)
        reservation.hold("downloads", 0)
        if isinstance(answer, Checked):
            reservation.hold("answer", 0)
            reservation.hold("images", size_of_images(answer))
            reservation.hold("jobs", size_of_jobs(answer))
            self._log_once(answer.unknown_fields)
        else:
            reservation.hold("answer", len(answer.body))
        return task, answer

    async def _ask(self, task: Check, reservation: Reservation, clock: QueueClock) -> Answer:
        async with self._service.queueing("its checks", clock):
            return await self._service.guards.ask(
                task, lambda num_bytes: reservation.hold("answer", size_of_frame(num_bytes))
            )

    async def _fetch(self, params_by_url: dict[str, str], reservation: Reservation) -> dict[str, bytes]:
        fetched: dict[str, bytes] = {}
        limit = asyncio.Semaphore(_FETCHES_AT_ONCE)
        num_bytes = 0

        def on_size(num_more_bytes: int) -> None:
            nonlocal num_bytes
            num_bytes += num_more_bytes
            reservation.hold("downloads", COPIES_TO_SEND * num_bytes)

        async def fetch(url: str, param: str) -> None:
            async with limit:
                fetched[url] = await self._service.fetcher.fetch(url, param, on_size)

        try:
            async with asyncio.TaskGroup() as group:
                for url, param in params_by_url.items():
                    group.create_task(fetch(url, param))
        except ExceptionGroup as errors:
            # A new exception has no reference cycle, which would keep the body and the downloads in memory.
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
