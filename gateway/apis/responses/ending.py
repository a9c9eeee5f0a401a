"""How a response ends: its last fields, and its last events."""

import time

from ....contract.errors import HTTP_STATUS, Problem
from ..api import Json
from ..documents import as_event
from ..openai import OPENAI

DONE = b"data: [DONE]\n\n"


def as_numbered_event(kind: str, number: int, fields: Json) -> bytes:
    return as_event({"type": kind, "sequence_number": number, **fields}, kind)


def ending_fields(status: str, problem: Problem | None = None) -> Json:
    fields: Json = {"status": status}
    if status == "completed":
        fields["completed_at"] = int(time.time())
    elif status == "incomplete":
        fields["incomplete_details"] = {"reason": "max_output_tokens"}
    elif problem:
        # OpenAI's schema allows only a few codes here, so ours has a field of its own.
        http_status = HTTP_STATUS[problem.code]
        code = "server_error" if http_status >= 500 else "invalid_prompt"
        code = "rate_limit_exceeded" if http_status == 429 else code
        fields["error"] = {"code": code, "message": problem.message, "selfright_code": problem.code}
    return fields


def last_events(response: Json, number: int, problem: Problem | None) -> list[bytes]:
    if problem is None:
        # The API has no event for a cancelled response.
        kind = "response.completed" if response["status"] == "completed" else "response.incomplete"
        return [as_numbered_event(kind, number, {"response": response})]
    # OpenAI's schema has the error's fields at the top, and its SDKs raise only if they are nested.
    error = OPENAI.error(problem).model_dump()
    flat = {"code": problem.code, "message": problem.message, "param": problem.param}
    return [
        as_numbered_event("error", number, flat | error),
        as_numbered_event("response.failed", number + 1, {"response": response}),
    ]
