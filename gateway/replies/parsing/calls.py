"""Reads tool calls. After its opener, a model writes one of these:

    {"name": "f", "arguments": {...}}         Hermes and Qwen; Llama 3 says "parameters"
    [{"name": "f", "arguments": {...}}, ...]  Mistral
    f[ARGS]{...}                              later Mistral models

A call that no grammar enforces is held back until it is whole, since a delta cannot be taken back.
What then turns out to be no call becomes content.
"""

import re
from collections.abc import Callable

import msgspec

from ....contract.structure import CallFormat
from .pieces import CallArguments, CallStart, Content, Piece
from .reader import Reading, TextReader

SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:/-]*")
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


_CALLS: msgspec.json.Decoder[_WrittenCall | list[_WrittenCall]] = msgspec.json.Decoder(
    _WrittenCall | list[_WrittenCall]
)


class CallReader:
    def __init__(self, reader: TextReader, call_format: CallFormat, emit: Callable[[Piece], None]) -> None:
        self._reader = reader
        self._format = call_format
        self._emit = emit
        self._held: list[str] = []  # read, but not yet known to be part of a call
        self._num_calls = 0

    def read_answer(self, lead: str) -> Reading[None]:
        """Reads to the end of the reply. `lead` is whitespace that has been read already."""
        self._held.append(lead)
        yield from self._space()
        yield from self._calls(may_be_bare=self._format.may_be_bare)
        while self._format.may_follow_text and (yield from self._reader.peek()):
            yield from self._reader.copy_until(self._format.opener, self._content)
            yield from self._calls(may_be_bare=False)
        yield from self._reader.copy_rest(self._content)

    def _calls(self, *, may_be_bare: bool) -> Reading[None]:
        """Reads as many calls as stand in a row here, which may be none."""
        while True:
            is_opened = yield from self._take(self._format.opener)
            yield from self._space()
            is_bare = may_be_bare and (yield from self._reader.peek()) == "{"
            if not (is_opened or is_bare) or not (yield from self._call(is_opened)):
                break
            self._held.clear()
            yield from self._space()
            if (yield from self._take(self._format.closer)):
                self._held.clear()
                yield from self._space()
            if not (yield from self._take(";")):
                yield from self._take(",")
            yield from self._space()
            if not (yield from self._reader.peek()):
                return
            may_be_bare = True
        self._content("".join(self._held))
        self._held.clear()

    def _call(self, is_opened: bool) -> Reading[bool]:
        if (yield from self._reader.peek()) not in ("{", "["):
            return (yield from self._name_then_arguments())
        if self._format.is_enforced:
            return (yield from self._streamed_call())
        text = yield from self._json()
        try:
            written = _CALLS.decode(text)
            calls = written if isinstance(written, list) else [written]
            # Without an opener, an object that merely has a name is more likely an answer.
            absent = b"{}" if is_opened else b""
            arguments = [bytes(call.arguments) or bytes(call.parameters) or absent for call in calls]
        except (ValueError, RecursionError):
            return False
        return self._emit_whole([call.name for call in calls], arguments)

    def _name_then_arguments(self) -> Reading[bool]:
        name = yield from self._name()
        if name not in self._format.names:
            return False
        if (yield from self._take("[CALL_ID]")):
            yield from self._name()
        yield from self._take("[ARGS]")
        if self._format.is_enforced:
            return (yield from self._streamed_arguments(name))
        return self._emit_whole([name], [(yield from self._json()).encode()])

    def _streamed_call(self) -> Reading[bool]:
        yield from self._take("[")
        if not (yield from self._take_all('{"name":', '"')):
            return False
        name = yield from self._name()
        if name not in self._format.names or not (yield from self._take_all('",', '"')):
            return False
        key = yield from self._name()
        if key not in ("arguments", "parameters") or not (yield from self._take_all('":')):
            return False
        if not (yield from self._streamed_arguments(name)):
            return False
        yield from self._take("}")
        yield from self._take("]")
        return True

    def _streamed_arguments(self, name: str) -> Reading[bool]:
        if (yield from self._reader.peek()) != "{":
            return False
        index = self._start(name)
        yield from self._reader.copy_json(lambda text: self._emit(CallArguments(index, text)))
        return True

    def _emit_whole(self, names: list[str], arguments: list[bytes]) -> bool:
        objects = [text for text in map(_as_object, arguments) if text is not None]
        if not names or len(objects) < len(names) or not self._format.names.issuperset(names):
            return False
        for name, text in zip(names, objects, strict=True):
            self._emit(CallArguments(self._start(name), text))
        return True

    def _start(self, name: str) -> int:
        self._emit(CallStart(self._num_calls, name))
        self._num_calls += 1
        return self._num_calls - 1

    def _content(self, text: str) -> None:
        self._emit(Content(text))

    def _take(self, expected: str) -> Reading[bool]:
        self._held.append((yield from self._reader.take(expected)))
        return bool(self._held[-1])

    def _take_all(self, *expected: str) -> Reading[bool]:
        for text in expected:
            if not (yield from self._take(text)):
                return False
            yield from self._space()
        return True

    def _space(self) -> Reading[None]:
        self._held.append((yield from self._reader.take_run(SPACE)))

    def _name(self) -> Reading[str]:
        self._held.append((yield from self._reader.take_run(_NAME)))
        return self._held[-1]

    def _json(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._reader.copy_json(parts.append)
        self._held.append("".join(parts))
        return self._held[-1]


def _as_object(arguments: bytes) -> str | None:
    """The arguments as the model spelled them, if they are a JSON object or a string that holds one."""
    try:
        text = msgspec.json.decode(arguments, type=str) if arguments.startswith(b'"') else arguments.decode()
        _OBJECT.decode(text)
    except (ValueError, RecursionError):
        return None
    return text
