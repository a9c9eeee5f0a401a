"""Structured output and tool calls, as the guards describe them to the engine and the gateway."""

from typing import Literal

import msgspec


class Grammar(msgspec.Struct, frozen=True):
    """A constraint on the reply. A guard has already compiled it, so it will compile in the engine too."""

    backend: Literal["llguidance", "outlines"]
    source: bytes  # llguidance's list of grammars, or a regex for Outlines
    marker_ids: tuple[int, ...] = ()  # the special tokens that the grammar names; all others stay masked


class Thinking(msgspec.Struct, frozen=True):
    """A reply may begin with reasoning between two markers, such as <think> and </think>."""

    opener: str
    closer: str
    is_open: bool  # the prompt already holds the opener


class CallFormat(msgspec.Struct, frozen=True):
    """How to find the tool calls in a reply."""

    names: frozenset[str]
    opener: str
    closer: str = ""
    may_be_bare: bool = False  # a call that starts the answer needs no opener
    may_follow_text: bool = True
    is_enforced: bool = False  # a grammar keeps each call valid, so it can be streamed before it ends


class ReplyFormat(msgspec.Struct, frozen=True):
    """How the gateway splits a reply into thinking, answer and tool calls. The default is plain text."""

    visible_token_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see
    thinking: Thinking | None = None
    calls: CallFormat | None = None


class Expectation(msgspec.Struct, frozen=True):
    """What a reply that ends with `stop` must satisfy. With tool calls, only they are checked."""

    param: str  # the field that constrains the answer
    answer_schema: str | None = None
    answer_grammar: str | None = None  # in llguidance's Lark
    argument_schemas: dict[str, str] = {}  # by the tool's name
    needs_call: bool = False


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: str
