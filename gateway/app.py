"""Every route. Those that only look at the server are answered here, and never wait behind other work."""

from functools import partial
from importlib.metadata import version

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ..contract.checks import OPENAPI_ROUTE
from ..contract.errors import Code, Refusal, shown
from ..contract.faults import INJECTABLE_KINDS, Injection
from .apis import APIS, messages, responses
from .apis.api import Api
from .handlers import Handlers
from .http.connections import Connections
from .http.middleware import Middleware, dialect_of
from .http.responses import json_response
from .http.uploads import read_body
from .responses.keeper import Keeper
from .responses.routes import ResponsesRoutes
from .service import Service
from .status import page, report

_SERVICE = web.AppKey("service", Service)
_VERSION = version("selfright")


def build_app(service: Service, connections: Connections, keeper: Keeper) -> web.Application:
    middleware, handlers = Middleware(service, page.PATHS), Handlers(service)
    app = web.Application(middlewares=[connections.track, middleware.handle])
    app[_SERVICE] = service
    app.on_response_prepare.extend([middleware.add_headers, connections.announce_close])
    app.add_routes(
        [
            *(_route_of(api, handlers) for api in APIS if api not in responses.APIS),
            *ResponsesRoutes(service, handlers, keeper).all(),
            web.get("/v1/models", _list_models),
            web.get("/v1/models/{name:.+}", _show_model),
            web.get("/health/live", _live),
            web.get("/health/ready", _ready),
            web.get("/health", _ready),
            web.get("/ping", _ready),
            web.post("/ping", _ready),
            web.get("/version", _version),
            web.get("/metrics", _metrics),
            web.get("/status", _status),
            *page.routes(service),
        ]
    )
    if not service.settings.disable_fastapi_docs:
        app.add_routes([web.get("/openapi.json", partial(handlers.answer, OPENAPI_ROUTE))])
    if service.settings.enable_fault_injection:
        app.add_routes([web.post("/admin/faults", _inject), web.delete("/admin/faults", _disarm)])
    return app


def _route_of(api: Api, handlers: Handlers) -> web.RouteDef:
    if api.encoder is None:
        return web.post(api.path, partial(handlers.answer, api.name))
    return web.post(api.path, partial(handlers.generate, api.name, api.encoder))


async def _live(request: web.Request) -> web.Response:
    return json_response({"state": request.app[_SERVICE].state})


async def _ready(request: web.Request) -> web.Response:
    state = request.app[_SERVICE].state
    return json_response({"state": state}, 200 if state in ("ready", "recovering") else 503)


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": _VERSION})


async def _metrics(request: web.Request) -> web.Response:
    body = generate_latest(request.app[_SERVICE].metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _status(request: web.Request) -> web.Response:
    return json_response(report.describe(request.app[_SERVICE]))


async def _list_models(request: web.Request) -> web.Response:
    models = await _models(request)
    paging = messages.page_fields(list(models)) if dialect_of(request) is messages.ANTHROPIC else {}
    return json_response({"object": "list", "data": list(models.values()), **paging})


async def _show_model(request: web.Request) -> web.Response:
    models, name = await _models(request), request.match_info["name"]
    if name not in models:
        raise Refusal(
            Code.MODEL_NOT_FOUND, f"The model {shown(name)} is not served here; see /v1/models.", "model"
        )
    return json_response(models[name])


async def _models(request: web.Request) -> dict[str, dict[str, object]]:
    """A request with Anthropic's headers gets its fields beside those of OpenAI."""
    service, is_anthropic = request.app[_SERVICE], dialect_of(request) is messages.ANTHROPIC
    await service.wait_until_open()
    limits = service.settings.limits_within(service.card.limits, service.capacity)
    facts = {"created": int(service.started_at), "max_model_len": limits.max_model_len}
    names, adapters = service.settings.model_names, service.settings.lora_modules
    return {
        name: {"id": name, "object": "model", "owned_by": "selfright", **facts}
        | ({"parent": names[0]} if name in adapters else {})
        | (messages.model_fields(name, service.started_at, limits.max_model_len) if is_anthropic else {})
        for name in (*names, *adapters)
    }


async def _inject(request: web.Request) -> web.Response:
    with request.app[_SERVICE].admission.enter() as reservation:
        body = await read_body(request, reservation)
    try:
        injection = msgspec.json.decode(body, type=Injection)
    except (msgspec.DecodeError, ValueError):
        injection = None
    if injection is None or injection.kind not in INJECTABLE_KINDS:
        kinds = ", ".join(INJECTABLE_KINDS)
        message = (
            f'Send {{"kind": K}}, where K is one of {kinds}. To aim it, add an integer "seed", '
            'a "request_id" or "phase": "decode".'
        )
        raise Refusal(Code.INVALID_VALUE, message, "kind")
    request.app[_SERVICE].supervisor.inject(injection)
    return json_response({"armed": injection})


async def _disarm(request: web.Request) -> web.Response:
    request.app[_SERVICE].supervisor.disarm()
    return json_response({"armed": None})
