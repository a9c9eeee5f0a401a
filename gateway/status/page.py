"""Serves the status page, whose files are in static/. None of these routes needs a key."""

from functools import partial
from pathlib import Path

from aiohttp import web

from ..http.responses import json_response
from ..service import Service

_FOLDER = Path(__file__).with_name("static")
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _CONTENT_TYPES
}
_ACCESS_PATH = "/page/access"

PATHS = frozenset([*_FILES, _ACCESS_PATH])


def routes(service: Service) -> list[web.RouteDef]:
    # The files are read now, so that an upgrade on disk cannot change the page of a running server.
    files = [
        web.get(path, partial(_send, file.read_text("utf-8"), _CONTENT_TYPES[file.suffix]))
        for path, file in _FILES.items()
    ]
    return [*files, web.get(_ACCESS_PATH, partial(_access, service))]


async def _send(text: str, content_type: str, request: web.Request) -> web.Response:
    return web.Response(text=text, content_type=content_type, headers={"Cache-Control": "no-cache"})


async def _access(service: Service, request: web.Request) -> web.Response:
    """Lets a page without a key watch the server, and learn that it needs one without being refused."""
    return json_response({"state": service.state, "needs_key": bool(service.settings.api_key)})
