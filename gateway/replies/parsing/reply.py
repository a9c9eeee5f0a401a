"""A reply is an optional thought, then an answer that may hold tool calls."""

import itertools
import re

import msgspec

from ....contract.structure import ReplyFormat, Thinking
from .calls import SPACE, CallReader
from .pieces import CallStart, Content, Piece, Reasoning
from .reader import Reading, TextReader

_NEWLINES = re.compile(r"\n*")


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._is_plain = reply_format.thinking is None and reply_format.calls is None
        self._reader = TextReader()
        self._pieces: list[Piece] = []
        self._reading = None if self._is_plain else self._read_reply()

    def feed(self, text: str) -> list[Piece]:
        if self._is_plain:
            return [Content(text)] if text else []
        self._reader.extend(text)
        return self._resume()

    def finish(self) -> list[Piece]:
        """Returns whatever was held back in case it began a marker or a call."""
        self._reader.close()
        return self._resume()

    def _resume(self) -> list[Piece]:
        if self._reading is not None:
            next(self._reading, None)
        pieces = _joined(self._pieces)
        self._pieces.clear()
        return pieces

    def _read_reply(self) -> Reading[None]:
        lead = ""
        if self._format.thinking:
            lead = yield from self._read_thought(self._format.thinking)
        if self._format.calls:
            yield from CallReader(self._reader, self._format.calls, self._pieces.append).read_answer(lead)
        else:
            self._pieces.append(Content(lead))
            yield from self._reader.copy_rest(lambda text: self._pieces.append(Content(text)))

    def _read_thought(self, thinking: Thinking) -> Reading[str]:
        """If there is no thought, returns the leading whitespace, which belongs to the answer."""
        if not thinking.is_open:
            lead = yield from self._reader.take_run(SPACE)
            if not (yield from self._reader.take(thinking.opener)):
                return lead
        yield from self._reader.take_run(_NEWLINES)
        yield from self._reader.copy_until(thinking.closer, lambda text: self._pieces.append(Reasoning(text)))
        yield from self._reader.take(thinking.closer)
        yield from self._reader.take_run(_NEWLINES)
        return ""


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    nonempty = (piece for piece in pieces if isinstance(piece, CallStart) or piece.text)
    for _, group in itertools.groupby(nonempty, type):
        run = list(group)
        texts = [piece.text for piece in run if not isinstance(piece, CallStart)]
        joined += [msgspec.structs.replace(run[0], text="".join(texts))] if len(texts) > 1 else run
    return joined
