"""Parts a reply's thought from the rest, which goes past the stop strings to the reader of calls."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from ....contract.structure import CallFormat, Channels, ReplyFormat, Thinking
from ..text import StopScanner
from .calls import CallReader
from .markers import Markers
from .pieces import CallArguments, CallStart, Content, Piece, Reasoning, joined
from .reader import NEWLINES, SPACE, Reading, TextReader, Trimmer

_MAX_HEADER_LENGTH = 256


class _Answer:
    """A stretch of the reply that is not thought. `recipient` is the tool that its header named."""

    def __init__(
        self, calls: CallFormat | None, emit: Callable[[Piece], None], num_calls: int, recipient: str | None
    ) -> None:
        self._emit = emit
        self._reader = TextReader()
        self.calls = CallReader(self._reader, calls, emit, num_calls) if calls else None
        self._reading: Reading[None] | None = None
        if self.calls:
            self._reading = self.calls.read_message(recipient) if recipient else self.calls.read_answer()

    def feed(self, text: str) -> None:
        if self._reading is None:
            self._emit(Content(text))
        elif text:
            self._reader.extend(text)
            next(self._reading, None)

    def finish(self, *, is_cut: bool, stop: str | None = None) -> None:
        is_stopped = bool(stop and self.calls and stop.strip() not in self.calls.end_markers)
        self._reader.close(is_cut=is_cut, is_stopped=is_stopped)
        if self._reading is not None:
            next(self._reading, None)


class ReplyParser:
    def __init__(
        self,
        reply_format: ReplyFormat,
        stops: tuple[str, ...] = (),
        *,
        is_streamed: bool = True,
        keeps_stop: bool = False,
        shows_special_tokens: bool = False,
    ) -> None:
        if (calls := reply_format.calls) and not (is_streamed or calls.is_enforced):
            reply_format = replace(reply_format, calls=replace(calls, holds_calls=True))
        self.markers = Markers(reply_format.special_tokens)
        self.stop: str | None = None  # the stop string that ended the reply
        self.has_broken_call = False  # the arguments of some call are not JSON
        self._format = self.markers.as_tokens(reply_format)
        self._stops = tuple(dict.fromkeys(stops + self.markers.as_tokens(stops)))
        self._keeps_stop = keeps_stop
        self._may_stop = True
        self._shown = self.markers.spelled if shows_special_tokens else self.markers.removed
        self._num_calls = 0
        self._reader = TextReader()
        self._pieces: list[Piece] = []
        channels = self._format.channels
        self._reading = self._read_messages(channels) if channels else self._read_reply()

    def feed(self, text: str, *, may_stop: bool = True) -> list[Piece]:
        """In `text`, a special token is its stand-in from `markers`."""
        if not text:
            return []
        self._may_stop = may_stop
        self._reader.extend(text)
        return self._resume()

    def finish(self, *, is_cut: bool = False) -> list[Piece]:
        """Returns whatever was held back. `is_cut` says that the reply ran out of tokens."""
        self._reader.close(is_cut=is_cut)
        return self._resume()

    def _resume(self) -> list[Piece]:
        next(self._reading, None)
        pieces = joined([self._finished(piece) for piece in self._pieces])
        self._pieces.clear()
        return pieces

    def _finished(self, piece: Piece) -> Piece:
        if isinstance(piece, CallStart) or not self.markers.stand_ins:
            return piece
        show = self.markers.spelled_in_json if isinstance(piece, CallArguments) else self._shown
        return replace(piece, text=show(piece.text))

    def _read_reply(self) -> Reading[None]:
        thinking = self._format.thinking
        if thinking and (thinking.is_open or (yield from self._reader.attempt(self._opens(thinking)))):
            yield from self._reader.take_run(NEWLINES)
            yield from self._read_thought(thinking.closer)
            yield from self._reader.take_run(NEWLINES)
        yield from self._read_answer(())

    def _opens(self, thinking: Thinking) -> Reading[bool]:
        yield from self._reader.take_run(SPACE)
        return bool((yield from self._reader.take(thinking.opener)))

    def _read_thought(self, closer: str) -> Reading[None]:
        """A call in a thought is only pondered, unless the reply ends with the thought still open."""
        reader, thought = self._reader, Trimmer(self._emit_thought)
        calls = self._format.calls and CallReader(reader, self._format.calls, self._pieces.append)
        markers = (closer, *calls.triggers) if calls else (closer,)
        while (marker := (yield from reader.copy_until(markers, thought))) not in (closer, ""):
            if calls and (yield from calls.is_ahead()):
                held: list[str] = []
                is_closed = yield from reader.copy_until((closer,), held.append)
                if not is_closed and not reader.is_cut and self._emit_calls_in("".join(held)):
                    return
                thought("".join(held))
            else:
                thought((yield from reader.take(marker)))
        yield from reader.take(closer)

    def _emit_calls_in(self, thought: str) -> bool:
        pieces: list[Piece] = []
        calls = self._format.calls and replace(self._format.calls, holds_calls=False)  # all count, or none
        answer = _Answer(calls, pieces.append, 0, None)
        answer.feed(thought)
        answer.finish(is_cut=False)
        if not answer.calls or not answer.calls.num_calls or answer.calls.has_broken_call:
            return False
        self._pieces += [Reasoning(piece.text) if isinstance(piece, Content) else piece for piece in pieces]
        return True

    def _read_messages(self, channels: Channels) -> Reading[None]:
        reader = self._reader
        if channels.is_open:
            yield from self._read_answer(channels.ends)
        while self.stop is None and (yield from reader.peek()):
            if (yield from reader.take_any((*channels.ends, channels.start))):
                continue
            header = yield from reader.attempt(self._header(channels))
            if header is None and reader.is_cut and reader.has_met_end:
                return
            recipient = _recipient(channels, header or "")
            if header and not recipient and header.strip() == channels.thought.strip():
                yield from reader.copy_until(channels.ends, self._emit_thought)
            else:
                yield from self._read_answer(channels.ends, recipient)

    def _header(self, channels: Channels) -> Reading[str | None]:
        """None if the model began a message without one."""
        beginnings = [
            known.strip().partition("$")[0][:3]
            for known in (channels.thought, *channels.texts, *channels.calls)
        ]
        header = ""
        while len(header) < _MAX_HEADER_LENGTH and (character := (yield from self._reader.peek())):
            header += yield from self._reader.take(character)
            if header.endswith(channels.header_ends):
                return header
            begun = header.lstrip()
            if header.endswith(channels.ends) or not any(
                begun.startswith(known) or known.startswith(begun) for known in beginnings
            ):
                break
        return None

    def _read_answer(self, ends: tuple[str, ...], recipient: str | None = None) -> Reading[None]:
        scanner = StopScanner(self._stops, keeps_stop=self._keeps_stop)
        answer = _Answer(self._format.calls, self._pieces.append, self._num_calls, recipient)

        def scan(text: str) -> None:
            if scanner.found is None:
                answer.feed(scanner.feed(text, may_stop=self._may_stop))
                self.stop = scanner.found and self.markers.spelled(scanner.found)

        end = yield from self._reader.copy_until(ends, scan)
        answer.feed(scanner.finish())
        answer.finish(is_cut=self._reader.is_cut and not end, stop=scanner.found)
        if answer.calls:
            self._num_calls = answer.calls.num_calls
            self.has_broken_call |= answer.calls.has_broken_call

    def _emit_thought(self, text: str) -> None:
        self._pieces.append(Reasoning(text))


def _recipient(channels: Channels, header: str) -> str | None:
    if header.strip() in (known.strip() for known in (channels.thought, *channels.texts)):
        return None
    found = re.search(channels.recipient, header.strip())
    return found[1] if found else None
