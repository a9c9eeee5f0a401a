"""What the guards know of an API. The APIs are in `gateway/apis/`, and each worker is given them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ...contract.errors import Problem
from .openai import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    TokenizeChat,
    TokenizeText,
)
from .translation import Incomplete, Translation

# All that the guards take. They have OpenAI's fields, and another API's parser translates into them.
NeutralRequest = (
    ChatRequest | CompletionRequest | EmbeddingRequest | TokenizeChat | TokenizeText | DetokenizeRequest
)
Parsed = NeutralRequest | Translation[NeutralRequest] | Incomplete[NeutralRequest]


@dataclass(frozen=True)
class KeyHeader:
    name: str
    scheme: str = ""  # the word before the key, if there is one

    def __str__(self) -> str:
        return f"{self.name}: {self.scheme} KEY" if self.scheme else f"{self.name}: KEY"

    def key_in(self, value: str) -> str | None:
        """None if the header's value has another scheme."""
        scheme, _, key = value.partition(" ") if self.scheme else ("", "", value)
        return key.strip() if scheme.lower() == self.scheme.lower() else None


BEARER = KeyHeader("Authorization", "Bearer")


@dataclass(frozen=True)
class Dialect:
    """What the APIs of one vendor share: the shape of an error, and where the API key is sent."""

    error_model: type[BaseModel]
    error: Callable[[Problem], BaseModel]
    key_headers: tuple[KeyHeader, ...]


@dataclass(frozen=True, kw_only=True)
class ApiSpec:
    name: str  # by which the gateway tells a worker what a body is
    path: str
    summary: str  # for the OpenAPI document
    bodies: tuple[type[BaseModel], ...]  # for the OpenAPI document
    parse: Callable[[dict[str, Any]], Parsed]  # runs in a guard worker, and raises Refusal
    dialect: Dialect
