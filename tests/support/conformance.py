"""A server whose every reply, chunk and error is held to OpenAI's own definitions of them.

The `openai` package's types are always used, and the schemas of openai/openai-openapi if they are at hand.
"""

import functools
import json
from pathlib import Path
from typing import get_args

from jsonschema import Draft202012Validator
from openai import types
from openai.types import responses
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

from support.server import Server

SCHEMAS = Path(__file__).parents[3] / "shared/data/openai-schemas.json"

_DEFINITIONS = {
    "chat.completion": (ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (types.Completion, "CreateCompletionResponse"),
    "model": (types.Model, "Model"),
    "list": (None, "ListModelsResponse"),
}
_EVENT_TYPES = {
    get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in get_args(get_args(responses.ResponseStreamEvent)[0])
}
_adapter = functools.cache(TypeAdapter)


class ConformingServer(Server):
    def request(self, method, route, headers=None, **options):
        response = super().request(method, route, headers, **options)
        is_openai = route.startswith("/v1/") or (response.status_code >= 400 and "/health" not in route)
        if is_openai and response.headers.get("Content-Type") == "application/json":
            check(json.loads(response.content, parse_constant=_refuse_constant))
        return response

    def stream(self, body):
        for event in super().stream(body):
            check(event, is_chunk=True)
            yield event

    def refusal(self, body, status=400):
        """Also checks that it did no harm."""
        restarts = self.restarts
        error = super().refusal(body, status)
        self.answer({"prompt": "Next.", "max_tokens": 1})
        assert self.restarts == restarts
        return error


def check(document, *, is_chunk=False):
    if definition := _responses_definition(document):
        kind, name = definition
        _adapter(kind).validate_json(json.dumps(document), strict=True)
    elif "error" in document:
        assert document["error"].keys() == {"message", "type", "param", "code"}
        types.ErrorObject.model_validate_json(json.dumps(document["error"]), strict=True)
        name = "ErrorResponse"
    else:
        kind, name = _DEFINITIONS[document["object"]]
        if kind is types.Completion:
            document = document | {"choices": [_excused(each, is_chunk) for each in document["choices"]]}
        if kind:
            kind.model_validate_json(json.dumps(document), strict=True)
        for member in document.get("data", []):
            check(member)
    if name and SCHEMAS.exists():
        _validator(name).validate(document)


def _responses_definition(document):
    if "sequence_number" in document:
        name = _event_names()[document["type"]] if SCHEMAS.exists() else None
        return _EVENT_TYPES[document["type"]], name
    if document.get("object") == "response.compaction":
        return dict, None  # the SDK's type leaves out the user's messages, which OpenAI sends too
    if "has_more" in document:
        return responses.ResponseItemList, "ResponseItemList"
    if document.get("object") == "response":
        return (dict, None) if document.get("deleted") else (responses.Response, "Response")
    return None


@functools.cache
def _event_names():
    schemas = json.loads(SCHEMAS.read_bytes())["components"]["schemas"]
    names = [member["$ref"].rpartition("/")[2] for member in schemas["ResponseStreamEvent"]["anyOf"]]
    return {schemas[name]["properties"]["type"]["enum"][0]: name for name in names}


def _excused(choice, is_chunk):
    """Without the two nulls that a plain completion must have and that its schema does not allow."""
    if is_chunk and choice["finish_reason"] is None:
        choice = choice | {"finish_reason": "stop"}
    logprobs = choice["logprobs"]
    # An echoed token that nothing predicts has no score.
    return choice | {
        "logprobs": logprobs and {k: [v for v in vs if v is not None] for k, vs in logprobs.items()}
    }


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@functools.cache
def _validator(name):
    def without_nullable(node):
        return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", False) else node

    components = json.loads(SCHEMAS.read_bytes(), object_hook=without_nullable)["components"]
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})
