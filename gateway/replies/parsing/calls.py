"""Reads an answer that may hold tool calls, in the format that a CallFormat describes.

A call begins once its name and the start of its arguments are read. Before that, what turns out to be no call
becomes content. After it, the arguments stream, and nothing can be taken back, unless calls are held.
"""

import json
import re
from collections.abc import Callable

import msgspec

from ....contract.structure import CallFormat, Literals, Tags
from .literals import LiteralReader
from .pieces import CallArguments, CallStart, Content, Piece
from .reader import NAME, SPACE, Reading, Sink, TextReader, Trimmer
from .tags import TagReader

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_KEYS = ("id", "type")
_DECORATION = re.compile(r"^functions\.|:\d+$")
_CLOSING_BRACES = re.compile(r"[\s}]*")


class CallReader:
    def __init__(
        self, reader: TextReader, call_format: CallFormat, emit: Callable[[Piece], None], num_calls: int = 0
    ) -> None:
        self.num_calls = num_calls
        self.has_broken_call = False
        self._reader = reader
        self._format = call_format
        self._emit = emit
        self._content = Trimmer(self._emit_content)
        self._heads = [head for head in call_format.heads if not head.lstrip().startswith("{")]
        # A head that is a tag of its own is plain enough without the opener, which models forget.
        tags = [head.strip().partition("$")[0] for head in self._heads if head.lstrip().startswith("<")]
        self._openers: tuple[str, ...] = (call_format.opener,)
        if call_format.misspelt_opener and not call_format.is_enforced:
            self._openers += (call_format.misspelt_opener,)
        self.triggers = (*self._openers, *tags)
        self.end_markers = {call_format.tail.strip(), call_format.closer.strip()} - {"", "}"}

    def read_answer(self) -> Reading[None]:
        """Reads to the end of the text."""
        reader, call_format = self._reader, self._format
        lead = yield from reader.take_run(SPACE)
        is_call = yield from self._leading_calls()
        self._content("" if is_call else lead)
        while call_format.may_follow_text or is_call:
            if is_call:
                space = yield from reader.take_run(SPACE)
                if (yield from reader.peek()) and not (yield from self.is_ahead()):
                    self._content(space)
            if not (trigger := (yield from reader.copy_until(self.triggers, self._content))):
                break
            is_call, text = yield from reader.recorded(self._block())
            if not is_call and self._is_cut_short():
                yield from self._skip_rest()
            elif not is_call:
                self._content(text or (yield from reader.take(trigger)))
        yield from reader.copy_until((), self._content)
        self._content.flush()

    def read_message(self, recipient: str) -> Reading[None]:
        """Reads a message whose header addressed it to a tool."""
        if self._format.heads == ("",):
            yield from self._reader.attempt(self._held(lambda calls: calls._only_arguments(recipient)))
        else:
            yield from self._reader.attempt(self._block(is_opened=True))
        if not (self._reader.is_cut and self._reader.has_met_end):
            yield from self.read_answer()

    def is_ahead(self) -> Reading[bool]:
        """Whether what comes next begins like a tagged call."""
        return self._reader.look_ahead(self._begins_call())

    def _only_arguments(self, recipient: str) -> Reading[bool]:
        if (yield from self._reader.peek_past_space()):
            yield from self._arguments(self._known_as(recipient))
        elif not self._reader.is_interrupted:
            self._start(self._known_as(recipient))("{}")
        return True

    def _held(self, read: Callable[["CallReader"], Reading[bool]]) -> Reading[bool]:
        """Reads one call. If calls are held, one whose arguments are broken counts as none."""
        if not self._format.holds_calls:
            return (yield from read(self))
        pieces: list[Piece] = []
        trial = CallReader(self._reader, self._format, pieces.append, self.num_calls)
        if not (yield from read(trial)):
            return False
        if trial.has_broken_call and ((yield from self._reader.peek()) or not self._reader.is_cut):
            return False
        self._adopt(trial, pieces)
        return True

    def _adopt(self, trial: "CallReader", pieces: list[Piece]) -> None:
        self.num_calls = trial.num_calls
        self.has_broken_call |= trial.has_broken_call
        self._content.drop()
        for piece in pieces:
            self._emit(piece)

    def _begins_call(self) -> Reading[bool]:
        is_opened = bool((yield from self._reader.take_any(self._openers)))
        if is_opened and ((yield from self._reader.sees("{")) or (yield from self._reader.sees("["))):
            return True
        # Prose such as "Time (UTC)" also begins with a tool's name.
        return (is_opened or self._heads != ["$name"]) and bool((yield from self._head(is_opened)))

    def _leading_calls(self) -> Reading[bool]:
        reader, call_format = self._reader, self._format
        is_tagged = yield from self.is_ahead()
        is_bare = call_format.may_be_bare and (not call_format.is_list or (yield from reader.sees("[")))
        if is_tagged or is_bare:
            if (yield from reader.attempt(self._block())):
                return True
            # Under a grammar, only a constrained answer may begin like a bare call.
            if self._is_cut_short() and (
                is_tagged or (call_format.is_enforced and call_format.may_follow_text)
            ):
                yield from self._skip_rest()
        return call_format.may_follow_text and (yield from reader.attempt(self._untagged_reply()))

    def _untagged_reply(self) -> Reading[bool]:
        """Calls without their markers, bare or in a code fence, count only if they are the whole reply."""
        pieces: list[Piece] = []
        trial = CallReader(self._reader, self._format, pieces.append, self.num_calls)
        if (yield from self._reader.take("```")):
            yield from self._reader.take_run(NAME)
        if not (yield from trial._block()) or trial.has_broken_call:
            return False
        yield from self._reader.match("```")
        yield from self._reader.take_run(SPACE)
        if (yield from self._reader.peek()):
            return False
        self._adopt(trial, pieces)
        return True

    def _block(self, *, is_opened: bool = False) -> Reading[bool]:
        """An opener, the calls that share it, and the closer. All but the first call may be missing."""
        reader, call_format = self._reader, self._format
        for opener in filter(None, self._openers):
            if (yield from reader.match(opener)) is not None:
                is_opened = True
        is_list = (yield from reader.match("[")) is not None
        if not (yield from self._held(lambda calls: calls._call(is_opened))):
            return False
        shares_opener = is_opened and (is_list or call_format.separator is not None)
        while (yield from reader.attempt(self._next_call(shares_opener))):
            pass
        if is_list:
            yield from reader.match("]")
        is_closed = call_format.closer and (yield from reader.match(call_format.closer)) is not None
        if not is_closed and self._is_cut_short():
            yield from self._skip_rest()
        return True

    def _next_call(self, is_opened: bool) -> Reading[bool]:
        yield from self._reader.take_run(SPACE)
        yield from self._reader.take_any((",", ";"))
        return (yield from self._held(lambda calls: calls._call(is_opened)))

    def _call(self, is_opened: bool) -> Reading[bool]:
        if self.num_calls == self._format.max_calls:
            return False
        if name := (yield from self._reader.attempt(self._head(is_opened))):
            yield from self._arguments(name)
            yield from self._reader.match(self._format.tail)
            return True
        return (yield from self._reader.match("{")) is not None and (yield from self._object(is_opened))

    def _head(self, is_opened: bool) -> Reading[str | None]:
        """The tool's name. Without an opener, it has to be one that was offered."""
        for head in self._heads:
            if slots := (yield from self._reader.match(head)):
                name = self._known_as(slots["$name"])
                is_offered = name in self._format.names
                is_doubtful = head == "$name" and not (is_opened and is_offered)
                if is_doubtful and not (yield from self._reader.peek_past_space()):
                    return None  # the reply's last word
                is_call = (is_opened or is_offered) and (yield from self._has_arguments())
                return name if is_call else None
        return None

    def _has_arguments(self) -> Reading[bool]:
        notation = self._format.arguments
        if isinstance(notation, Tags):
            return (yield from TagReader(self._reader, self._format, notation, lambda _: None).is_ahead())
        return (yield from self._reader.sees(notation.brackets[0] if isinstance(notation, Literals) else "{"))

    def _object(self, is_opened: bool) -> Reading[bool]:
        """The rest of a call that is a JSON object, which is understood in any format."""
        name = arguments = None
        while (key := (yield from self._json(LiteralReader.key))) is not None:
            key = key.strip(' \t\r\n":')
            is_object = (yield from self._reader.peek()) == "{"
            if key in _ARGUMENT_KEYS and is_object and name:
                yield from self._arguments(name, is_json=True)
                yield from self._reader.attempt(self._rest_of_object())
                return True
            if key == "function" and is_object:
                yield from self._reader.take("{")
                continue
            if key not in _NAME_KEYS + _ARGUMENT_KEYS + _OTHER_KEYS:
                return False
            value = yield from self._json(LiteralReader.value)
            if key in _NAME_KEYS and not (name := self._name_in(value, is_opened)):
                return False
            if key in _ARGUMENT_KEYS and not (arguments := _as_object(value)):
                return False
            if (yield from self._reader.match(",")) is None:
                break
        # Without an opener, an object that merely has a name is more likely an answer.
        if not name or not (arguments or is_opened) or not (yield from self._rest_of_object()):
            return False
        self._start(name)(arguments or "{}")
        return True

    def _rest_of_object(self) -> Reading[bool]:
        while (yield from self._reader.match(",")) is not None and (yield from self._json(LiteralReader.key)):
            yield from self._json(LiteralReader.value)
        return "}" in (yield from self._reader.take_run(_CLOSING_BRACES))

    def _json(self, read: Callable[[LiteralReader], Reading[bool]]) -> Reading[str | None]:
        parts: list[str] = []
        yield from self._reader.take_run(SPACE)
        is_whole = yield from read(LiteralReader(self._reader, self._format, parts.append))
        return "".join(parts) if is_whole else None

    def _name_in(self, value: str | None, is_opened: bool) -> str | None:
        if not value or not value.startswith('"') or not (name := json.loads(value)):
            return None
        name = self._known_as(name) if NAME.fullmatch(name) else None
        return name if is_opened or name in self._format.names else None

    def _arguments(self, name: str, *, is_json: bool = False) -> Reading[None]:
        sink, notation = self._start(name), self._format.arguments
        if isinstance(notation, Tags) and not is_json:
            types = self._format.argument_types.get(name, {})
            is_whole = yield from TagReader(self._reader, self._format, notation, sink).arguments(types)
        else:
            yield from self._reader.take_run(SPACE)
            is_whole = yield from LiteralReader(self._reader, self._format, sink).arguments()
        if not is_whole:
            self.has_broken_call = True
            rest: Sink = (lambda _: None) if self._is_cut_short() else sink
            yield from self._reader.copy_until((self._format.closer.strip(), self._format.opener), rest)

    def _known_as(self, written: str) -> str:
        """The offered tool that a name stands for, or else the name without its decoration."""
        if written in self._format.names and self._format.written_name == "$name":
            return written
        name = _DECORATION.sub("", written) or written
        alike = [known for known in self._format.names if known.lower() == name.lower()]
        return alike[0] if len(alike) == 1 else name

    def _start(self, name: str) -> Sink:
        index = self.num_calls
        self.num_calls += 1
        self._content.drop()
        self._emit(CallStart(index, name))
        return lambda text: self._emit(CallArguments(index, text))

    def _skip_rest(self) -> Reading[str]:
        return self._reader.copy_until((), lambda _: None)

    def _is_cut_short(self) -> bool:
        return self._reader.is_cut and self._reader.has_met_end

    def _emit_content(self, text: str) -> None:
        if not self._format.needs_call:
            self._emit(Content(text))


def _as_object(value: str | None) -> str | None:
    """Arguments that are a JSON object, or a string that holds one."""
    if value in ("null", '""'):
        return "{}"
    if not value or not value.startswith('"'):
        return value if value and value.startswith("{") else None
    try:
        text = msgspec.json.decode(value, type=str)
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return None
    return text
