"""Reads text that is still arriving as if it were all there.

Each method is a generator that yields when it needs more text, and returns only what no later text could
change. A parser built from them therefore cannot tell how the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")
NEWLINES = re.compile(r"\n*")
NAME = re.compile(r"[\w.:/-]*")

_SLOTS = {
    "$name": NAME,
    "$id": NAME,
    "$is_string": NAME,
    "$key": re.compile('[^"<>\n\ud800-\udfff]*'),  # surrogates stand for special tokens
}
_PATTERN_PART = re.compile(r"\$[a-z_]+|[^\s$]+")


class TextReader:
    def __init__(self) -> None:
        self.is_cut = False  # the reply ran out of tokens
        self.is_interrupted = False  # that, or a stop string ended it where the model had more to say
        self.has_met_end = False  # some method wanted more text than the reply has
        self._text = ""
        self._position = 0
        self._is_closed = False
        self._num_attempts = 0
        self._attempted: list[str] = []  # what the attempts under way have read

    def extend(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def close(self, *, is_cut: bool, is_stopped: bool = False) -> None:
        self._is_closed, self.is_cut, self.is_interrupted = True, is_cut, is_cut or is_stopped

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the reply."""
        while self._position == len(self._text):
            if self._is_closed:
                self.has_met_end = True
                break
            yield
        return self._text[self._position : self._position + 1]

    def peek_past_space(self) -> Reading[str]:
        def first_character() -> Reading[str]:
            yield from self.take_run(SPACE)
            return (yield from self.peek())

        return self.look_ahead(first_character())

    def take(self, expected: str) -> Reading[str]:
        """`expected` if it comes next, else nothing."""
        while True:
            ahead = self._text[self._position : self._position + len(expected)]
            if ahead == expected:
                return self._advance(len(expected))
            if not expected.startswith(ahead):
                return ""
            if self._is_closed:
                self.has_met_end = True
                return ""
            yield

    def take_any(self, options: tuple[str, ...]) -> Reading[str]:
        for option in options:
            if (yield from self.take(option)):
                return option
        return ""

    def take_run(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is a character class with a star."""
        parts: list[str] = []
        yield from self.copy_run(run, parts.append)
        return "".join(parts)

    def match(self, pattern: str) -> Reading[dict[str, str] | None]:
        """Takes a format's pattern, however it is spaced, and returns what stands in its slots."""
        return self.attempt(self._match(pattern), keeps=lambda slots: slots is not None)

    def sees(self, pattern: str) -> Reading[bool]:
        """Whether a pattern that is not empty comes next. Nothing is taken."""
        return bool(pattern) and (yield from self.look_ahead(self._match(pattern))) is not None

    def look_ahead(self, reading: Reading[Result]) -> Reading[Result]:
        return self.attempt(reading, keeps=lambda _: False)

    def attempt(self, reading: Reading[Result], keeps: Callable[[Result], bool] = bool) -> Reading[Result]:
        """Puts back what `reading` took, unless it succeeds."""
        result, text = yield from self.recorded(reading)
        if not keeps(result):
            if self._attempted:
                self._attempted.pop()
            if len(text) <= self._position:
                self._position -= len(text)
            else:
                self._text, self._position = text + self._text[self._position :], 0
        return result

    def recorded(self, reading: Reading[Result]) -> Reading[tuple[Result, str]]:
        """The result of `reading`, and the text that it took."""
        first = len(self._attempted)
        self._num_attempts += 1
        result = yield from reading
        self._num_attempts -= 1
        text = "".join(self._attempted[first:])
        self._attempted[first:] = [text] if self._num_attempts else []
        return result, text

    def copy_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            match = run.match(self._text, self._position)
            if not match or not match[0]:
                return
            sink(self._advance(len(match[0])))

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Stops before the first marker and returns it, or at the end of the reply and returns nothing."""
        whole, beginning = _searches(markers)
        while not (found := whole.search(self._text, self._position)) and not self._is_closed:
            earliest = max(self._position, len(self._text) - max(map(len, markers), default=0))
            held = beginning.search(self._text, earliest)
            sink(self._advance((held.start() if held else len(self._text)) - self._position))
            yield
        sink(self._advance((found.start() if found else len(self._text)) - self._position))
        return found[0] if found else ""

    def _match(self, pattern: str) -> Reading[dict[str, str] | None]:
        slots = {}
        for part in _PATTERN_PART.findall(pattern):
            yield from self.take_run(SPACE)
            if part in _SLOTS:
                slots[part] = yield from self.take_run(_SLOTS[part])
            if not (slots[part] if part in _SLOTS else (yield from self.take(part))):
                return None
        return slots

    def _advance(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += length
        if self._num_attempts:
            self._attempted.append(text)
        return text


class Trimmer:
    """Passes text on but for the newlines at its end, which before a marker are only layout."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._num_newlines = 0

    def __call__(self, text: str) -> None:
        if body := text.rstrip("\n"):
            self.flush()
            self._sink(body)
        self._num_newlines += len(text) - len(body)

    def flush(self) -> None:
        self._sink("\n" * self._num_newlines)
        self.drop()

    def drop(self) -> None:
        self._num_newlines = 0


@functools.lru_cache(maxsize=256)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker, and for the beginning of one at the end of the text."""
    whole = [re.escape(marker) for marker in markers if marker]
    beginnings = [re.escape(marker[:end]) + r"\Z" for marker in markers for end in range(1, len(marker))]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(beginnings) or "(?!)")
