"""The OpenAPI document, made from the very models that check requests."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ...contract.errors import HTTP_STATUS, Code
from ...contract.settings import ALL
from .openai import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeChat, TokenizeText

_POSTS: dict[str, tuple[str, list[type[BaseModel]]]] = {
    "/v1/chat/completions": ("A chat completion, or with `stream` its chunks as events", [ChatRequest]),
    "/v1/completions": ("A completion, or with `stream` its chunks as events", [CompletionRequest]),
    "/tokenize": ("The token ids of a text or of a conversation", [TokenizeText, TokenizeChat]),
    "/detokenize": ("The text of token ids", [DetokenizeRequest]),
}
_GETS = {
    "/v1/models": "The names that the model is served under",
    "/status": "Engines, incidents and quarantined requests",
}
_OPEN_GETS = {
    "/health/live": "The gateway runs",
    "/health/ready": "An engine is up, or is expected back soon. It says nothing of load",
    "/health": "The same as /health/ready",
    "/ping": "The same as /health/ready",
    "/version": "The server's version",
    "/metrics": "Prometheus metrics",
}
_LOGPROB_COUNTS = (
    ("ChatRequest", "top_logprobs"),
    ("CompletionRequest", "logprobs"),
    ("CompletionRequest", "prompt_logprobs"),
)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: Code


class Error(BaseModel):
    error: ErrorDetail


def describe_api(max_logprobs: int) -> dict[str, Any]:
    models: list[type[BaseModel]] = [Error, *(model for _, bodies in _POSTS.values() for model in bodies)]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    if max_logprobs != ALL:
        for model_name, field in _LOGPROB_COUNTS:
            schema = definitions["$defs"][model_name]["properties"][field]
            schema.get("anyOf", [schema])[0].update(minimum=0, maximum=max_logprobs)

    def json_of(*choices: type[BaseModel]) -> dict[str, Any]:
        return {
            "application/json": {"schema": {"anyOf": [references[model, "validation"] for model in choices]}}
        }

    refusals = {
        str(status): {
            "description": ", ".join(code for code in Code if HTTP_STATUS[code] == status),
            "content": json_of(Error),
        }
        for status in HTTP_STATUS.values()
    }

    def operation(answer: str, **more: object) -> dict[str, Any]:
        return {"summary": answer, "responses": {"200": {"description": answer}, **refusals}, **more}

    paths = {
        path: {"post": operation(answer, requestBody={"required": True, "content": json_of(*bodies)})}
        for path, (answer, bodies) in _POSTS.items()
    }
    paths |= {path: {"get": operation(answer)} for path, answer in _GETS.items()}
    paths |= {path: {"get": operation(answer, security=[])} for path, answer in _OPEN_GETS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Selfright", "version": version("selfright")},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
