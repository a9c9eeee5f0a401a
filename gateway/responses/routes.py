"""The routes of stored responses."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from ...contract.errors import Code, Refusal, shown
from ..apis import responses
from ..apis.documents import encode
from ..apis.responses.compaction import CompactionEncoder
from ..handlers import Handlers
from ..http.middleware import OWNER
from ..http.responses import deliver
from ..requests.admission import Reservation
from ..service import Service
from .creating import Creator
from .following import follow
from .keeper import Keeper

Answer = Callable[[web.Request, str, Reservation], Awaitable[bytes | web.StreamResponse]]

_MAX_ITEMS, _DEFAULT_ITEMS = 100, 20


class ResponsesRoutes:
    def __init__(self, service: Service, handlers: Handlers, keeper: Keeper) -> None:
        self._service = service
        self._handlers = handlers
        self._keeper = keeper
        self._store = keeper.store.responses
        self._creator = Creator(service, handlers, keeper)

    def all(self) -> list[web.RouteDef]:
        one = responses.API.path + "/{id}"
        return [
            web.post(responses.API.path, self._creator.create),
            web.post(responses.COMPACT.path, self._compact),
            self._route("GET", one, self._retrieve),
            self._route("DELETE", one, self._delete),
            self._route("POST", f"{one}/cancel", self._cancel),
            self._route("GET", f"{one}/input_items", self._list_input),
        ]

    def _route(self, method: str, path: str, answer: Answer) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            with self._service.admission.enter() as reservation:
                await self._service.wait_until_open()
                body = await answer(request, request.match_info["id"], reservation)
                return await deliver(request, reservation, body) if isinstance(body, bytes) else body

        return web.route(method, path, handle)

    async def _compact(self, request: web.Request) -> web.StreamResponse:
        read_items = partial(self._store.read_items, request[OWNER])
        return await self._handlers.generate(responses.COMPACT.name, CompactionEncoder, request, read_items)

    async def _retrieve(
        self, request: web.Request, response_id: str, reservation: Reservation
    ) -> bytes | web.StreamResponse:
        is_streamed = _choice(request, "stream", ("false", "true")) == "true"
        after = _integer(request, "starting_after", -1, range(-1, 2**53))
        if not is_streamed:
            if "starting_after" in request.query:
                raise Refusal(Code.INVALID_VALUE, "starting_after needs stream=true.", "starting_after")
            return (await self._store.find(response_id, request[OWNER])).body
        await self._require_background(request, response_id, "streamed again")
        return await follow(self._service, self._keeper, request, reservation, response_id, after + 1)

    async def _delete(self, request: web.Request, response_id: str, _: Reservation) -> bytes:
        await self._store.delete(response_id, request[OWNER])
        if run := self._keeper.runs.get(response_id):
            run.reply.cancel()
        return encode({"id": response_id, "object": "response", "deleted": True})

    async def _cancel(self, request: web.Request, response_id: str, _: Reservation) -> bytes:
        await self._require_background(request, response_id, "cancelled")
        await self._keeper.cancel(response_id)
        return (await self._store.find(response_id, request[OWNER])).body

    async def _list_input(self, request: web.Request, response_id: str, _: Reservation) -> bytes:
        limit = _integer(request, "limit", _DEFAULT_ITEMS, range(1, _MAX_ITEMS + 1))
        is_ascending = _choice(request, "order", ("desc", "asc")) == "asc"
        items = await self._store.list_input(
            response_id, request[OWNER], request.query.get("after"), limit + 1, is_ascending=is_ascending
        )
        page = items[:limit]
        return encode(
            {
                "object": "list",
                "data": [msgspec.Raw(item.json) for item in page],
                "first_id": page[0].id if page else "",
                "last_id": page[-1].id if page else "",
                "has_more": len(items) > limit,
            }
        )

    async def _require_background(self, request: web.Request, response_id: str, action: str) -> None:
        if not (await self._store.find(response_id, request[OWNER])).is_background:
            message = f'Only a response that was made with "background": true can be {action}.'
            raise Refusal(Code.INVALID_VALUE, message, "background")


def _choice(request: web.Request, name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    if (value := request.query.get(name, choices[0]).lower()) not in choices:
        message = f"{name} is {shown(value)}, but it must be {' or '.join(choices)}."
        raise Refusal(Code.INVALID_VALUE, message, name)
    return value


def _integer(request: web.Request, name: str, default: int, allowed: range) -> int:
    text = request.query.get(name, str(default))
    try:
        if (value := int(text)) in allowed:
            return value
    except ValueError:
        pass
    message = f"{name} is {shown(text)}, but it must be an integer from {allowed[0]} to {allowed[-1]}."
    raise Refusal(Code.INVALID_VALUE, message, name)
