"""The one log record that ends a request. It never has an error's message, which may quote the prompt."""

import contextlib
import re
import time
from dataclasses import dataclass, field

import msgspec
import structlog
from aiohttp import web

from ...contract.errors import HTTP_STATUS, Problem
from ..monitoring.phases import Phases
from ..replies.reply import Reply

_MAX_TEXT_CHARS = 128  # of what a caller chose: the route, `param` and `user`
_MAX_PARSED_BYTES = 2**18  # well under a millisecond of the event loop
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a caller who left before any was sent
# Such as `messages[0].role`. A key of any other form may be prompt text that was put in the wrong place.
_PLAIN_PATH = re.compile(r"(?:\.?\w+(?=[.\[]|\Z)|\[\d+\])*", re.ASCII)

log = structlog.get_logger()


class _UserField(msgspec.Struct):
    user: str | None = None


@dataclass
class RequestRecord:
    """Filled in while the request is handled."""

    request_id: str
    method: str
    route: str
    peer: str | None
    arrived_at: float = field(default_factory=time.monotonic)
    key: int | None = None  # its position in --api-key, counted from 1
    user: str | None = None
    status: int | None = None  # once it has been sent
    problem: Problem | None = None
    bug: Exception | None = None
    has_hung_up: bool = False

    def note_body(self, body: bytes) -> None:
        """Reads `user` here, so that the log has it even if the guards refuse the request."""
        if len(body) <= _MAX_PARSED_BYTES:
            with contextlib.suppress(ValueError, RecursionError):
                user = msgspec.json.decode(body, type=_UserField).user
                self.user = user and user[:_MAX_TEXT_CHARS]

    def write(self, reply: Reply | None, *, errors_only: bool) -> None:
        if self.bug:
            log.error("request failed", **self._fields(reply), exc_info=self.bug)
        elif self.problem and self.status == 200:
            log.warning("stream cut", **self._fields(reply))
        elif self.problem:
            write = log.warning if HTTP_STATUS[self.problem.code] >= 500 else log.info
            write("request refused", **self._fields(reply))
        elif not errors_only:
            event = "request finished" if reply else "request answered"
            log.info("caller hung up" if self.has_hung_up else event, **self._fields(reply))

    def _fields(self, reply: Reply | None) -> dict[str, object]:
        problem = self.problem
        fields: dict[str, object] = {
            "request_id": self.request_id,
            "method": self.method,
            "route": self.route,
            "status": self.status or _CLIENT_CLOSED_REQUEST,
            "code": problem and problem.code.value,
            "param": problem and _plain_part(problem.param),
            "key": self.key,
            "user": self.user,
            "peer": self.peer,
            "duration_s": time.monotonic() - self.arrived_at,
        }
        fields |= fields_of_reply(reply) if reply else {}
        return loggable(fields)


RECORD = web.RequestKey("record", RequestRecord)


def loggable(fields: dict[str, object]) -> dict[str, object]:
    return {name: _shortened(value) for name, value in fields.items() if value is not None}


def fields_of_reply(reply: Reply) -> dict[str, object]:
    timeline, now = reply.timeline, time.monotonic()
    finish_reasons = sorted({choice.finish_reason for choice in reply.choices if choice.finish_reason})
    return {
        "user": reply.user,
        "prompt_tokens": reply.num_prompt_tokens,
        "cached_tokens": reply.num_cached_tokens,
        "completion_tokens": reply.num_completion_tokens,
        "first_token_s": reply.first_token_s or 0.0,
        "check_s": timeline.submitted_at - reply.arrived_at,
        **Phases.of(timeline)._asdict(),
        "replica": timeline.replica,
        "resumptions": timeline.num_resumptions,
        "paused_s": timeline.paused_s + now - (timeline.paused_at or now),
        "finish_reason": ",".join(finish_reasons) or None,
    }


def _plain_part(param: str | None) -> str | None:
    match = _PLAIN_PATH.match(param or "", 0, _MAX_TEXT_CHARS)
    return (match and match[0]) or None


def _shortened(value: object) -> object:
    if isinstance(value, str):
        return value[:_MAX_TEXT_CHARS]
    return round(value, 3) if isinstance(value, float) else value
