"""Finds a model's formats from its chat template, and from a prompt how the reply will begin."""

import contextlib
from collections.abc import Set

from msgspec.structs import replace

from ...contract.formats import CHANNEL_PARSERS, FORMATS, THOUGHTS, Format, Thought
from ...contract.structure import Channels, Tags, Thinking
from ..text.template import ChatTemplate

_PROBE = "probe1234"  # as a call's name and its id, which Mistral wants to be nine characters long


def find_format(template: str, tool_call_parser: str | None, reasoning_parser: str | None) -> Format | None:
    """A flag narrows the choice to the versions of one format."""
    name = tool_call_parser or CHANNEL_PARSERS.get(reasoning_parser or "")
    entries = [entry for entry in FORMATS if name is None or name in entry.parsers]
    written = _rendered_call(template)
    found = [entry for entry in entries if _has_written(entry, _squeezed(written))]
    found.sort(key=lambda entry: entry.calls.may_be_bare)  # a bare call is also part of a tagged one
    # A template that writes a call in some other way may use the same tags for it.
    if _PROBE not in written or f'"name":"{_PROBE}"' in _squeezed(written):
        found += [
            entry for entry in entries if entry.mentions and all(text in template for text in entry.mentions)
        ]
    return found[0] if found else entries[-1] if name else None


def find_thoughts(template: str, reasoning_parser: str | None) -> list[Thought]:
    if reasoning_parser:
        return [entry for entry in THOUGHTS if reasoning_parser in entry.parsers]
    return [entry for entry in THOUGHTS if entry.opener in template or entry.closer in template]


def expected_thinking(
    thoughts: list[Thought], prompt_text: str, added_tokens: Set[str], *, is_chosen: bool
) -> Thinking | None:
    """`is_chosen` says that a flag named the format, so the tokenizer need not confirm it."""
    for _, opener, closer in thoughts:
        own_tokens = {token for token in added_tokens if token in opener or token in closer}
        opened_at, closed_at = prompt_text.rfind(opener), prompt_text.rfind(closer)
        last = max(opened_at, closed_at)
        since = prompt_text[last:]
        # Some added token stands between any two turns. A marker that the user typed is in an earlier one.
        if last >= 0 and not any(token in since for token in added_tokens - own_tokens):
            return Thinking(opener, closer, is_open=True) if opened_at > closed_at else None
        if own_tokens or is_chosen:
            return Thinking(opener, closer, is_open=False)
    return None


def expected_channels(channels: Channels, prompt_text: str) -> Channels:
    last_message = prompt_text.rpartition(channels.start)[2]
    is_open = any(end in last_message for end in channels.header_ends)
    return replace(channels, is_open=is_open and not any(end in last_message for end in channels.ends))


def _rendered_call(template: str) -> str:
    """A conversation with one call, or nothing if the template takes none."""
    renderer = ChatTemplate(template, {"bos_token": "", "eos_token": ""})
    for arguments in ({"key": "value"}, '{"key": "value"}'):
        call = {"id": _PROBE, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
        question = {"role": "user", "content": [{"type": "text", "text": "text"}]}
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            return renderer.render([question, {"role": "assistant", "content": [], "tool_calls": [call]}], {})
    return ""


def _has_written(entry: Format, written: str) -> bool:
    calls = entry.calls
    header = entry.channels.calls[0] if entry.channels else ""
    start = header + ("" if calls.may_be_bare else calls.opener) + "[" * calls.is_list + calls.heads[0]
    if isinstance(calls.arguments, Tags):
        start += calls.arguments.head.replace("$key", "key").replace("$is_string", "true")
    elif calls.arguments:
        start += f"{calls.arguments.brackets[0]}key{calls.arguments.assignment}"
    names = (_PROBE, calls.written_name.replace("$name", _PROBE).replace("$number", "0"))
    return any(_squeezed(start.replace("$name", name).replace("$id", _PROBE)) in written for name in names)


def _squeezed(text: str) -> str:
    return "".join(text.split())
