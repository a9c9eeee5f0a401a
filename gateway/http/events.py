"""A stream of server-sent events. Until its first byte, a failure can still be sent as an HTTP status."""

from collections.abc import Iterable

from aiohttp import web

from ..requests.admission import Reservation
from .responses import bounded_write

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# Legal in JSON, but clients that split lines the Unicode way would cut an event at them.
_LINE_SEPARATORS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class EventStream:
    def __init__(self, request: web.Request, reservation: Reservation) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request = request
        self._reservation = reservation

    @property
    def is_open(self) -> bool:
        return self.response.prepared

    async def send(self, events: Iterable[bytes], *, is_last: bool = False) -> None:
        """Raises ConnectionError if the caller has gone, or has stopped reading."""
        data = b"".join(events)
        if not data.isascii():
            for separator, escape in _LINE_SEPARATORS.items():
                data = data.replace(separator, escape)
        async with bounded_write(self._request, self._reservation, len(data)):
            await self.response.prepare(self._request)
            if is_last:
                await self.response.write_eof(data)
            else:
                await self.response.write(data)
