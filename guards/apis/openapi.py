"""The OpenAPI document, made from the APIs' records and the models that check requests."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ...contract.errors import HTTP_STATUS, Code
from ...contract.settings import ALL
from .spec import BEARER, ApiSpec, Dialect, KeyHeader

_GETS = {
    "/v1/models": "The names that the model is served under",
    "/status": "Engines, incidents and quarantined requests",
}
_STORED_RESPONSES = {
    ("/v1/responses/{id}", "get"): "A stored response, or with `stream` its events after `starting_after`",
    ("/v1/responses/{id}", "delete"): "Deletes a stored response",
    ("/v1/responses/{id}/cancel", "post"): "Cancels a background response",
    ("/v1/responses/{id}/input_items", "get"): "The conversation before a stored response",
}
_RESPONSE_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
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


def describe_apis(apis: Sequence[ApiSpec], max_logprobs: int) -> dict[str, Any]:
    """The routes that take no body are described in the dialect of the first API."""
    models = dict.fromkeys(model for api in apis for model in (api.dialect.error_model, *api.bodies))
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

    def operation(summary: str, dialect: Dialect = apis[0].dialect, **more: object) -> dict[str, Any]:
        refusals = {
            str(status): {
                "description": ", ".join(code for code in Code if HTTP_STATUS[code] == status),
                "content": json_of(dialect.error_model),
            }
            for status in HTTP_STATUS.values()
        }
        if dialect.key_headers != (BEARER,):
            more["security"] = _security(dialect.key_headers)
        return {"summary": summary, "responses": {"200": {"description": summary}, **refusals}, **more}

    def post(api: ApiSpec) -> dict[str, Any]:
        body = {"required": True, "content": json_of(*api.bodies)}
        return operation(api.summary, api.dialect, requestBody=body)

    paths = {api.path: {"post": post(api)} for api in apis}
    for (path, method), summary in _STORED_RESPONSES.items():
        paths.setdefault(path, {})[method] = operation(summary, parameters=[_RESPONSE_ID])
    paths |= {path: {"get": operation(summary)} for path, summary in _GETS.items()}
    paths |= {path: {"get": operation(summary, security=[])} for path, summary in _OPEN_GETS.items()}
    key_headers = tuple(dict.fromkeys(header for api in apis for header in api.dialect.key_headers))
    paths["/v1/models"]["get"]["security"] = _security(key_headers)  # every API's clients list the models
    return {
        "openapi": "3.1.0",
        "info": {"title": "Selfright", "version": version("selfright")},
        "paths": paths,
        "security": _security((BEARER,)),
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {_scheme_name(header): _scheme(header) for header in key_headers},
        },
    }


def _security(headers: Sequence[KeyHeader]) -> list[dict[str, list[str]]]:
    """The empty alternative stands for a server that was started without --api-key."""
    alternatives: list[dict[str, list[str]]] = [{_scheme_name(header): []} for header in headers]
    return [*alternatives, {}]


def _scheme_name(header: KeyHeader) -> str:
    return "key" if header == BEARER else header.name


def _scheme(header: KeyHeader) -> dict[str, str]:
    if header.scheme:
        return {"type": "http", "scheme": header.scheme.lower()}
    return {"type": "apiKey", "in": "header", "name": header.name}
