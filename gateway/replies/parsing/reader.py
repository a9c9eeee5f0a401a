"""Reads text that is still arriving as if it were all there.

Each method is a generator that yields when it needs more text, and returns only what no later text could
change. A parser built from them therefore cannot tell how the text was cut. Nothing is read twice, apart
from the few characters that may be the start of a marker.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]

_PLAIN_IN_STRING = re.compile(r'[^"\\\n]*')
_PLAIN_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")


class TextReader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_closed = False

    def extend(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def close(self) -> None:
        self._is_closed = True

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the reply."""
        while self._position == len(self._text) and not self._is_closed:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, expected: str) -> Reading[str]:
        """`expected` if it comes next, else nothing."""
        while True:
            ahead = self._text[self._position : self._position + len(expected)]
            if ahead == expected:
                return self._advance(len(expected))
            if self._is_closed or not expected.startswith(ahead):
                return ""
            yield

    def take_run(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is a character class with a star."""
        parts: list[str] = []
        yield from self._copy_run(run, parts.append)
        return "".join(parts)

    def copy_rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            sink(self._advance(len(self._text) - self._position))

    def copy_until(self, marker: str, sink: Sink) -> Reading[None]:
        """Stops before the marker, or at the end of the reply."""
        while (found := self._text.find(marker, self._position)) < 0:
            if self._is_closed:
                found = len(self._text)
                break
            sink(self._advance(len(self._text) - self._position - self._num_held_for(marker)))
            yield
        sink(self._advance(found - self._position))

    def copy_json(self, sink: Sink) -> Reading[None]:
        """Copies an object or array, stopping early at a character that JSON cannot have there."""
        depth = 0
        while True:
            character = yield from self.peek()
            if character == '"' and depth:
                if not (yield from self._copy_string(sink)):
                    return
            elif character in ("{", "[") or (depth and character in ("}", "]")):
                depth += 1 if character in "{[" else -1
                sink(self._advance(1))
            else:
                return
            if depth == 0:
                return
            yield from self._copy_run(_PLAIN_BETWEEN_STRINGS, sink)

    def _copy_string(self, sink: Sink) -> Reading[bool]:
        sink(self._advance(1))
        while True:
            yield from self._copy_run(_PLAIN_IN_STRING, sink)
            character = yield from self.peek()
            if character not in ('"', "\\"):
                return False
            sink(self._advance(1))
            if character == '"':
                return True
            if (yield from self.peek()):
                sink(self._advance(1))

    def _copy_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            match = run.match(self._text, self._position)
            if not match or not match[0]:
                return
            sink(self._advance(len(match[0])))

    def _num_held_for(self, marker: str) -> int:
        tail = self._text[max(self._position, len(self._text) - len(marker) + 1) :]
        if marker[0] not in tail:
            return 0
        return next((len(tail) - at for at in range(len(tail)) if marker.startswith(tail[at:])), 0)

    def _advance(self, length: int) -> str:
        start = self._position
        self._position += length
        return self._text[start : self._position]
