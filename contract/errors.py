"""Every way in which a request or a start can fail."""

import json
import reprlib
from enum import StrEnum

import msgspec


class Code(StrEnum):
    INVALID_VALUE = "invalid_value"
    UNSUPPORTED_PARAMETER = "unsupported_parameter"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    TOKEN_ID_OUT_OF_RANGE = "token_id_out_of_range"
    INVALID_IMAGE = "invalid_image"
    TOO_MANY_IMAGES = "too_many_images"
    IMAGE_EXCEEDS_BATCH_BUDGET = "image_exceeds_batch_budget"
    INVALID_SCHEMA = "invalid_schema"
    INVALID_API_KEY = "invalid_api_key"
    MODEL_NOT_FOUND = "model_not_found"
    RESPONSE_NOT_FOUND = "response_not_found"
    PREVIOUS_RESPONSE_NOT_FOUND = "previous_response_not_found"
    ROUTE_NOT_FOUND = "route_not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    REQUEST_TOO_LARGE = "request_too_large"
    REQUEST_QUARANTINED = "request_quarantined"
    SCHEMA_VIOLATION = "schema_violation"
    OVERLOADED = "overloaded"
    INTERNAL_ERROR = "internal_error"
    ENGINE_UNAVAILABLE = "engine_unavailable"
    REQUEST_TIMEOUT = "request_timeout"
    STORE_UNAVAILABLE = "store_unavailable"


HTTP_STATUS = {
    Code.INVALID_VALUE: 400,
    Code.UNSUPPORTED_PARAMETER: 400,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.TOKEN_ID_OUT_OF_RANGE: 400,
    Code.INVALID_IMAGE: 400,
    Code.TOO_MANY_IMAGES: 400,
    Code.IMAGE_EXCEEDS_BATCH_BUDGET: 400,
    Code.INVALID_SCHEMA: 400,
    Code.PREVIOUS_RESPONSE_NOT_FOUND: 400,
    Code.INVALID_API_KEY: 401,
    Code.RESPONSE_NOT_FOUND: 404,
    Code.MODEL_NOT_FOUND: 404,
    Code.ROUTE_NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.REQUEST_TOO_LARGE: 413,
    # Not 5xx, which SDKs retry.
    Code.REQUEST_QUARANTINED: 422,
    Code.SCHEMA_VIOLATION: 422,
    Code.OVERLOADED: 429,
    Code.INTERNAL_ERROR: 500,
    Code.ENGINE_UNAVAILABLE: 503,
    Code.REQUEST_TIMEOUT: 504,
    Code.STORE_UNAVAILABLE: 507,
}


class Problem(msgspec.Struct, frozen=True, tag=True):
    """A refusal as it crosses between processes."""

    code: Code
    message: str
    param: str | None = None


class Refusal(Exception):
    """Ends one request. The message names the value, the limit and the way out."""

    def __init__(self, code: Code, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(code, _encodable(message), param and _encodable(param))

    @classmethod
    def of(cls, problem: Problem) -> "Refusal":
        return cls(problem.code, problem.message, problem.param)


class StartupError(Exception):
    """The server cannot start, and trying again will not help. The message gives the next step."""


class _Abbreviator(reprlib.Repr):
    def repr1(self, x: object, level: int) -> str:
        # Spelled as in JSON (null, true, false), which is what the caller sent.
        return json.dumps(x) if x is None or isinstance(x, bool) else super().repr1(x, level)


_ABBREVIATOR = _Abbreviator()
_ABBREVIATOR.maxstring = _ABBREVIATOR.maxother = 80


def shown(value: object) -> str:
    """A caller's value, short enough to quote in a message."""
    return _ABBREVIATOR.repr(value)


def _encodable(text: str) -> str:
    # A message may quote a caller's lone surrogate, which UTF-8 cannot carry.
    return text.encode(errors="backslashreplace").decode()
