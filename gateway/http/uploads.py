"""Reads a request's body, within bounds on its size and on how slowly it may come."""

import asyncio
import io

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...contract.bounds import MAX_BODY_BYTES
from ...contract.errors import Code, Refusal
from ..pacing import LoopPacer
from ..requests.admission import Reservation
from ..requests.sizes import COPIES_TO_SEND

_STALL_TIMEOUT_S = 60.0
_SLOWEST_BYTES_PER_S = 1000


async def read_body(request: web.Request, reservation: Reservation, pacer: LoopPacer | None = None) -> bytes:
    """Counted as it comes, since a compressed or chunked body does not say how large it is."""
    _refuse_if_too_large(request.content_length or 0)
    loop = asyncio.get_running_loop()
    try:
        if request.content.is_eof():  # most bodies come with their headers
            reservation.hold("body", COPIES_TO_SEND * request.content.total_bytes)
            _refuse_if_too_large(request.content.total_bytes)
            return await request.content.read()
        with io.BytesIO() as body:  # whose getvalue() makes no copy
            async with reservation.waiting_for_caller(_STALL_TIMEOUT_S) as timeout:
                while chunk := await request.content.readany():
                    _refuse_if_too_large(body.tell() + len(chunk))
                    reservation.hold("body", COPIES_TO_SEND * (body.tell() + len(chunk)))
                    body.write(chunk)
                    if not request.content.at_eof():
                        # Each byte extends the deadline a little, so a very slow upload times out too.
                        earned_until = (timeout.when() or 0) + len(chunk) / _SLOWEST_BYTES_PER_S
                        timeout.reschedule(min(earned_until, loop.time() + _STALL_TIMEOUT_S))
                        # Many fast uploads at once, or a compressed one, would starve other requests.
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
