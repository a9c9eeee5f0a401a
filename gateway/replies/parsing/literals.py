"""Turns a value into JSON while it is being written, be it JSON, Python's notation or Gemma's.

Valid JSON passes unchanged. Slips whose meaning is plain are mended: a raw newline or quote in a string, an
unknown escape, a comma too many, a bracket too few.
"""

import json
import re

from ....contract.structure import CallFormat, Literals
from .reader import SPACE, Reading, Sink, TextReader

WORD = re.compile(r"[\w.+-]*")

_MAX_DEPTH = 200
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"[\w.$@/ -]*")
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_NUM_DIGITS = {"u": 4, "x": 2}


def scalar(word: str) -> str | None:
    """The JSON for a number or a constant."""
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower())


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Its methods return whether the value was whole. If not, the reader stands where it went wrong."""

    def __init__(self, reader: TextReader, call_format: CallFormat, sink: Sink) -> None:
        self._reader = reader
        self._sink = sink
        self._closer = call_format.closer
        self._raw_quote = call_format.arguments.quote if isinstance(call_format.arguments, Literals) else ""

    def arguments(self) -> Reading[bool]:
        """An object, in braces or in the parentheses of a Python call."""
        opening = yield from self._reader.take_any(("{", "("))
        return bool(opening) and (yield from self._members("{", _CLOSING[opening], 0))

    def value(self, depth: int = 0) -> Reading[bool]:
        if opening := (yield from self._reader.take_any(tuple(_CLOSING))):
            kind = "{" if opening == "{" else "["
            return depth < _MAX_DEPTH and (yield from self._members(kind, _CLOSING[opening], depth + 1))
        if quote := (yield from self._take_quote()):
            return (yield from self._string(quote))
        word = yield from self._reader.take_run(WORD)
        if not word or (self._reader.is_cut and not (yield from self._reader.peek())):
            self._sink(word)
            return False
        self._sink(scalar(word) or f'"{word}"')
        return True

    def key(self) -> Reading[bool]:
        """Up to the start of the value."""
        if quote := (yield from self._take_quote()):
            if not (yield from self._string(quote)):
                return False
        elif word := (yield from self._reader.take_run(_BARE_KEY)):
            self._sink(f'"{word.strip()}"')
        else:
            return False
        self._sink((yield from self._reader.take_run(SPACE)))
        if not (assignment := (yield from self._reader.take_any((":", "=")))):
            return False
        self._sink(":" if assignment == ":" else ": ")
        self._sink((yield from self._reader.take_run(SPACE)))
        return True

    def _members(self, kind: str, closing: str, depth: int) -> Reading[bool]:
        self._sink(kind)
        gap, has_comma = "", True
        while True:
            space = yield from self._reader.take_run(SPACE)
            is_closed = yield from self._reader.take(closing)
            if is_closed or (yield from self._is_call_over()):
                self._sink((space if is_closed else "") + _CLOSING[kind])
                return True
            self._sink(gap + space)
            if not has_comma or (kind == "{" and not (yield from self.key())):
                return False
            if not (yield from self.value(depth)):
                return False
            self._sink((yield from self._reader.take_run(SPACE)))
            gap = yield from self._reader.take(",")
            has_comma = bool(gap)

    def _take_quote(self) -> Reading[str]:
        return self._reader.take_any((self._raw_quote, '"' * 3, "'" * 3, '"', "'"))

    def _string(self, quote: str) -> Reading[bool]:
        self._sink('"')
        if quote == self._raw_quote:
            yield from self._reader.copy_until((quote,), self._characters)
            is_whole = bool((yield from self._reader.take(quote)))
        else:
            is_whole = yield from self._quoted(quote)
        self._sink('"' if is_whole else "")
        return is_whole

    def _quoted(self, quote: str) -> Reading[bool]:
        while True:
            yield from self._reader.copy_run(_PLAIN[quote[0]], self._characters)
            if (yield from self._reader.take("\\")):
                yield from self._escape()
            elif (yield from self._reader.attempt(self._closes_string(quote))):
                return True
            elif (yield from self._reader.take(quote[0])):
                self._characters(quote[0])
            else:
                return False

    def _escape(self) -> Reading[None]:
        letter = yield from self._reader.take_any(tuple("\"\\/bfnrt'ux"))
        digits = ""
        while len(digits) < _NUM_DIGITS.get(letter, 0):
            if not (digit := (yield from self._reader.take_any(tuple("0123456789abcdefABCDEF")))):
                self._characters(f"\\{letter}{digits}")
                return
            digits += digit
        if digits:
            self._sink(f"\\u{digits:0>4}")
        else:
            self._sink({"'": "'", "": "\\\\"}.get(letter, f"\\{letter}"))

    def _closes_string(self, quote: str) -> Reading[bool]:
        """A quote does so only where the value could end."""
        reader = self._reader
        if not (yield from reader.take(quote)):
            return False
        return (yield from reader.peek_past_space()) in ",:=}])" or (yield from reader.sees(self._closer))

    def _is_call_over(self) -> Reading[bool]:
        if not (yield from self._reader.peek()):
            return not self._reader.is_interrupted
        return (yield from self._reader.sees(self._closer))

    def _characters(self, text: str) -> None:
        self._sink(escaped(text))
