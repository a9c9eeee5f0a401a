"""Anthropic's Messages API. A reply is a list of content blocks, and its stream opens one block at a time."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel
from pydantic_core import from_json

from ...contract.errors import HTTP_STATUS, Code, Problem
from ...guards.apis.body import well_formed
from ...guards.apis.messages.bodies import CountTokensRequest, MessagesRequest
from ...guards.apis.messages.parser import parse_count, parse_message
from ...guards.apis.spec import BEARER, Dialect, KeyHeader
from ..replies.choice import Delta
from ..replies.cursor import Cursor
from ..replies.parsing import CallArguments, CallStart, Content, Piece, Reasoning
from .api import Api, Encoder, Json
from .documents import as_event

_MAX_CHARACTERS = 8192  # in one event: a line over 128 KiB breaks some clients
_QUIET_S = 5.0
_SIGNATURE = "unsigned"  # some clients send a thought back only if it has one; none is checked
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
    507: "api_error",
}


class MessagesErrorDetail(BaseModel):
    type: str
    message: str
    param: str | None
    code: Code


class MessagesError(BaseModel):
    type: Literal["error"] = "error"
    error: MessagesErrorDetail


def _error(problem: Problem) -> MessagesError:
    kind, message = _ERROR_TYPES.get(HTTP_STATUS[problem.code], "invalid_request_error"), problem.message
    if problem.code == Code.CONTEXT_LENGTH_EXCEEDED and problem.param != "max_tokens":
        message = f"prompt is too long: {message}"  # by these words, agents know to compact their history
    detail = MessagesErrorDetail(type=kind, message=message, param=problem.param, code=problem.code)
    return MessagesError(error=detail)


ANTHROPIC = Dialect(error_model=MessagesError, error=_error, key_headers=(KeyHeader("x-api-key"), BEARER))


def model_fields(name: str, created_at: float, max_length: int) -> Json:
    """What Anthropic's /v1/models says of a model, besides its id."""
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(int(created_at), UTC),
        "lifecycle": "active",
        "max_input_tokens": max_length,
        "max_tokens": max_length,
    }


def page_fields(ids: list[str]) -> Json:
    """For a list that is sent whole."""
    return {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}


class MessageEncoder(Encoder):
    def __init__(self, request_id: str, model: str, cursor: Cursor) -> None:
        super().__init__(request_id, model, cursor)
        (self._reader,) = cursor.readers
        self._index = -1
        self._open_type: str | None = None
        self._sent_at = time.monotonic()

    def opening(self) -> list[bytes]:
        ending = {"stop_reason": None, "stop_sequence": None}
        message = self._message([]) | ending | {"usage": self._usage() | {"output_tokens": 0}}
        return [_encoded({"type": "message_start", "message": message})]

    def events(self, delta: Delta) -> list[bytes]:
        events = [event for piece in delta.pieces for event in self._changes(piece)]
        has_ids = self._cursor.options.return_token_ids and delta.tokens
        # Tokens give no event while they are a hidden thought, or may be the start of a stop sequence.
        is_quiet = not (delta.tokens or delta.finish_reason) or time.monotonic() > self._sent_at + _QUIET_S
        if not events and (is_quiet or has_ids):
            events = [{"type": "ping"}]
        if has_ids:
            events[-1]["token_ids"] = [token.id for token in delta.tokens]
        if events:
            self._sent_at = time.monotonic()
        return list(map(_encoded, events))

    def closing(self) -> list[bytes]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return list(map(_encoded, (*self._close_block(), ending, {"type": "message_stop"})))

    def failure(self, problem: Problem) -> list[bytes]:
        return [_encoded(_error(problem).model_dump())]

    def whole(self) -> Json:
        reader = self._reader
        blocks: list[Json] = []
        if thought := reader.thought:
            blocks.append({"type": "thinking", "thinking": thought, "signature": _SIGNATURE})
        if text := reader.content:
            blocks.append({"type": "text", "text": text})
        blocks += [_tool_use(call.name) | {"input": _input(call.arguments)} for call in reader.tool_calls]
        message = self._message(blocks) | self._ending() | {"usage": self._usage()}
        if self._cursor.options.return_token_ids:
            message["token_ids"] = reader.job_state.job.output_ids[: reader.choice.num_tokens]
        return message

    def _changes(self, piece: Piece) -> Iterator[Json]:
        match piece:
            case CallStart(_, name):
                yield from self._open_block(_tool_use(name))
            case CallArguments(_, text):
                yield from self._additions("input_json_delta", "partial_json", text)
            case Content(text) if text:
                if self._open_type != "text":
                    yield from self._open_block({"type": "text", "text": ""})
                yield from self._additions("text_delta", "text", text)
            case Reasoning(text) if text:
                if self._open_type != "thinking":
                    yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
                yield from self._additions("thinking_delta", "thinking", text)

    def _open_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._index, self._open_type = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _additions(self, kind: str, field: str, text: str) -> Iterator[Json]:
        for start in range(0, len(text), _MAX_CHARACTERS):
            delta = {"type": kind, field: text[start : start + _MAX_CHARACTERS]}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close_block(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield from self._additions("signature_delta", "signature", _SIGNATURE)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, blocks: list[Json]) -> Json:
        head = {"id": f"msg_{self._request_id}", "type": "message", "role": "assistant"}
        return head | {"model": self._model, "content": blocks}

    def _ending(self) -> Json:
        choice, sequence = self._reader.choice, None
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length":
            is_as_asked = self._reader.job_state.job.max_tokens == int(self._cursor.options.extras)
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        cursor = self._cursor
        return {
            "input_tokens": cursor.num_prompt_tokens - cursor.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cursor.num_cached_tokens,
            "output_tokens": cursor.num_completion_tokens,
        }


def _encoded(event: Json) -> bytes:
    return as_event(event, event["type"])


def _tool_use(name: str) -> Json:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": {}}


def _input(arguments: str) -> object:
    """Of a call that was cut short, the arguments as far as they parse, as a client makes of its stream."""
    with suppress(ValueError, RecursionError):
        return well_formed(json.loads(arguments))  # `from_json` refuses half a surrogate pair
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}


API = Api(
    name="messages",
    path="/v1/messages",
    summary="A message in Anthropic's format, or with `stream` its events",
    bodies=(MessagesRequest,),
    parse=parse_message,
    encoder=MessageEncoder,
    dialect=ANTHROPIC,
)
COUNT_TOKENS = Api(
    name="count_tokens",
    path="/v1/messages/count_tokens",
    summary="The number of tokens in the prompt of a Messages request",
    bodies=(CountTokensRequest,),
    parse=parse_count,
    dialect=ANTHROPIC,
)
