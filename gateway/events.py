"""A stream of server-sent events. Until its first byte, a failure can still have a status of its own."""

import asyncio
from collections.abc import Iterable

import msgspec
from aiohttp import web

_STALL_TIMEOUT_S = 120.0
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ENCODER = msgspec.json.Encoder()
# Legal in JSON, but clients that split lines the Unicode way would cut an event at them.
_LINE_SEPARATORS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class EventStream:
    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request

    @property
    def is_open(self) -> bool:
        return self.response.prepared

    async def send(self, events: Iterable[object], *, is_last: bool = False) -> None:
        """Raises ConnectionError if the caller has gone, or has stopped reading."""
        data = b"".join(b"data: %b\n\n" % _ENCODER.encode(event) for event in events)
        if not data.isascii():
            for separator, escape in _LINE_SEPARATORS.items():
                data = data.replace(separator, escape)
        try:
            async with asyncio.timeout(_STALL_TIMEOUT_S):
                await self.response.prepare(self._request)
                await (
                    self.response.write_eof(data + b"data: [DONE]\n\n")
                    if is_last
                    else self.response.write(data)
                )
        except TimeoutError:
            if self._request.transport:
                self._request.transport.abort()
            raise ConnectionResetError from None
