"""Turns arguments that stand between tags into a JSON object while they are being written."""

import json
from collections.abc import Mapping, Set

from ....contract.structure import CallFormat, Tags
from .literals import WORD, LiteralReader, escaped, scalar
from .reader import SPACE, Reading, Sink, TextReader

_NOT_STRING = frozenset({"object", "array", "number", "boolean", "null"})
_CONSTANT_SPELLINGS = ("true", "false", "null", "True", "False", "None")
_TYPES = {"{": "object", "[": "array", "true": "boolean", "false": "boolean", "null": "null"}


class TagReader:
    """Its methods return whether what they read was whole."""

    def __init__(self, reader: TextReader, call_format: CallFormat, tags: Tags, sink: Sink) -> None:
        self._reader = reader
        self._format = call_format
        self._tags = tags
        self._sink = sink
        self._call_end = call_format.tail or call_format.closer

    def is_ahead(self) -> Reading[bool]:
        """Whether an argument or the end of the call comes next."""
        return (yield from self._reader.sees(self._tags.head)) or (yield from self._is_call_over())

    def arguments(self, types: Mapping[str, Set[str]]) -> Reading[bool]:
        self._sink("{")
        comma = ""
        while slots := (yield from self._reader.match(self._tags.head)):
            key = slots["$key"].strip()
            self._sink(f'{comma}"{escaped(key)}": ')
            comma = ", "
            stated = {"true": {"string"}, "false": _NOT_STRING}.get(slots.get("$is_string", ""))
            yield from self._reader.take(self._tags.padding)
            if not (yield from self._value(stated or types.get(key) or _NOT_STRING | {"string"})):
                return False
        is_whole = yield from self._is_call_over()
        self._sink("}" if is_whole else "")
        return is_whole

    def _value(self, types: Set[str]) -> Reading[bool]:
        if found := (yield from self._reader.attempt(self._scalar(types))):
            self._sink(found)
            return True
        if _TYPES.get((yield from self._reader.peek_past_space())) not in types:
            self._sink('"')
            is_whole = yield from self._text(lambda text: self._sink(escaped(text)))
            self._sink('"' if is_whole else "")
            return is_whole
        if "string" not in types:
            yield from self._reader.take_run(SPACE)
            is_whole = yield from LiteralReader(self._reader, self._format, self._sink).value()
            return is_whole and (yield from self._take_tail())
        # It may be JSON or a string that begins like JSON, and only its end tells.
        parts: list[str] = []
        if not (yield from self._text(parts.append)):
            self._sink("".join(parts))
            return False
        self._sink(_json_or_string("".join(parts)))
        return True

    def _scalar(self, types: Set[str]) -> Reading[str | None]:
        if types == {"string"}:
            return None
        yield from self._reader.take_run(SPACE)
        word = yield from self._reader.take_run(WORD)
        # Templates write null or None. Where a string may stand, "none" is one.
        is_string = "string" in types and word.isalpha() and word not in _CONSTANT_SPELLINGS
        found = None if is_string else scalar(word)
        is_allowed = found and _TYPES.get(found, "number") in types
        return found if is_allowed and (yield from self._take_tail()) else None

    def _text(self, sink: Sink) -> Reading[bool]:
        ends = [self._tags.tail]
        if not self._format.is_enforced:
            ends.append(self._call_end.strip())  # models forget the last argument's tail
        markers = (*(self._tags.padding + end for end in ends), *ends)
        while marker := (yield from self._reader.copy_until(markers, sink)):
            if (yield from self._take_tail()):
                return True
            sink((yield from self._reader.take(marker)))
        return False

    def _take_tail(self) -> Reading[bool]:
        """A tail that neither an argument nor the call's end follows is part of the value."""
        return self._reader.attempt(self._tail())

    def _tail(self) -> Reading[bool]:
        if (yield from self._reader.match(self._tags.tail)) is None:
            return (yield from self._reader.sees(self._format.tail + self._format.closer))
        return (yield from self.is_ahead()) or (self._reader.is_cut and self._reader.has_met_end)

    def _is_call_over(self) -> Reading[bool]:
        if not (yield from self._reader.peek_past_space()):
            return not self._reader.is_interrupted
        return (yield from self._reader.sees(self._call_end)) or (
            yield from self._reader.sees(self._format.closer)
        )


def _json_or_string(text: str) -> str:
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return f'"{escaped(text)}"'
    return text.strip()  # as written, since an escape may decode to half a surrogate pair
