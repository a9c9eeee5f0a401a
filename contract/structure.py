"""Structured output and tool calls, as the guards describe them to the engine and the gateway."""

from typing import Literal

import msgspec


class Grammar(msgspec.Struct, frozen=True):
    """A constraint that a guard has compiled once, so the engine knows that it can."""

    backend: Literal["llguidance", "outlines"]
    source: bytes


class ReplyFormat(msgspec.Struct, frozen=True):
    """How the gateway splits a reply into thinking, answer and tool calls. The default is plain text."""

    visible_token_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see


class Expectation(msgspec.Struct, frozen=True):
    """What a reply that ends with `stop` must satisfy."""


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: str
