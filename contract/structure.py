"""Structured output and tool calls, as the guards describe them to the engine and the gateway."""

import json
from typing import Any, Literal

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


class Tags(msgspec.Struct, frozen=True, tag=True):
    """Each argument stands between tags. A string has no quotes there, so the schema tells it from JSON."""

    head: str  # holds $key, and $is_string if the model says so itself
    tail: str
    padding: str = ""  # on both sides of a value


class Literals(msgspec.Struct, frozen=True, tag=True):
    """Arguments with bare keys, as in f(a=1) or f{a:1}."""

    brackets: str
    assignment: str
    comma: str
    quote: str = ""  # encloses a string that has no escapes; without one, strings are Python's


class CallFormat(msgspec.Struct, frozen=True):
    """How a model writes tool calls. Both the reply's parser and its grammar are made from this.

    Calls stand between `opener` and `closer`. Each is a head, the arguments and `tail`. A head holds $name,
    and may hold $id. A model may leave out any newline in these.
    """

    names: frozenset[str] = frozenset()  # of the tools that the request offers
    opener: str = ""
    closer: str = ""
    may_be_bare: bool = False  # a call that starts the answer needs no opener
    may_follow_text: bool = True  # false if the request constrains the answer
    is_enforced: bool = False  # the request has a grammar
    heads: tuple[str, ...] = ('{"name": "$name", "arguments": ',)  # a grammar allows only the first
    arguments: Tags | Literals | None = None  # None is a JSON object
    tail: str = ""
    separator: str | None = None  # between calls that share an opener; None if each has its own
    is_list: bool = False  # the calls stand in square brackets
    written_name: str = "$name"  # may hold $number, which counts the conversation's calls
    sorts_keys: bool = False
    needs_call: bool = False  # the request allows no answer
    holds_calls: bool = False  # until each is whole, so that a broken one can become content
    max_calls: int | None = None
    argument_types: dict[str, dict[str, frozenset[str]]] = {}  # JSON's types by tool and key, for Tags
    misspelt_opener: str = ""  # which the model often writes; it is read, but no grammar allows it

    def spell(self, name: str, arguments: str) -> str:
        """One call as the model would write it. `arguments` is JSON."""
        written_name = self.written_name.replace("$number", "0").replace("$name", name)
        head = self.heads[0].replace("$id", "0").replace("$name", written_name)
        call = head + _spell_arguments(self.arguments, arguments) + self.tail
        call = f"[{call}]" if self.is_list else call
        return call if self.may_be_bare else self.opener + call + self.closer


class Channels(msgspec.Struct, frozen=True):
    """A reply is a series of messages, and each one's header says whether it is thought, text or a call."""

    start: str  # before each header; the prompt holds the first
    header_ends: tuple[str, ...]
    ends: tuple[str, ...]  # of a message; another message follows the first of these
    thought: str
    texts: tuple[str, ...]  # the first is the final answer's
    calls: tuple[str, ...]  # these hold $name
    recipient: str  # a regex that finds the tool's name in any header of a call
    is_open: bool = False  # the prompt ends inside a message of text


class ReplyFormat(msgspec.Struct, frozen=True):
    """How the gateway splits a reply into thinking, answer and tool calls. The default is plain text."""

    visible_token_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see
    thinking: Thinking | None = None
    calls: CallFormat | None = None
    channels: Channels | None = None
    special_tokens: tuple[str, ...] = ()  # the spellings of the visible tokens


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


def _spell_arguments(notation: Tags | Literals | None, arguments: str) -> str:
    if notation is None:
        return arguments
    try:
        values = msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):  # a client may send back a call that was cut short
        return arguments
    if isinstance(notation, Literals):
        pairs = (key + notation.assignment + _json(value) for key, value in values.items())
        return notation.brackets[0] + notation.comma.join(pairs) + notation.brackets[1]
    return "".join(
        notation.head.replace("$is_string", _json(isinstance(value, str))).replace("$key", key)
        + notation.padding
        + (value if isinstance(value, str) else _json(value))
        + notation.padding
        + notation.tail
        for key, value in values.items()
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
