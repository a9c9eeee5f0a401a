"""Renders a conversation so that all of it reaches the prompt.

Templates refuse, or silently drop, what their authors did not expect: a second system message, text beside
a call, a user's turn after a result. So the template is first tried on the conversation's outline, and the
conversation is rewritten as little as makes every probe appear. What is learnt is kept for each outline.
"""

import contextlib
import hashlib
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from ...contract.errors import Code, Refusal, shown
from ...contract.settings import Settings
from ..apis.openai import Conversation
from ..apis.structure_fields import Function
from ..structure import StructureGuard
from ..structure.tools import NO_ARGUMENTS, read_offer
from ..text.codec import Codec
from ..text.template import ChatTemplate, Turn
from .effort import Effort
from .outline import Outline, Probe, TurnOutline
from .rewrites import (
    CALL_FORMS,
    SIMPLIFICATIONS,
    Chat,
    Rewrite,
    calls_as_text,
    named_call_ids,
    rewritten,
    roles_alternating,
    tools_as_text,
)

Rewrites = frozenset[Rewrite]
SpellCall = Callable[[str, str], str]

_MAX_OUTLINES = 4096
_USER = TurnOutline("user")
_ONE_CALL = Outline((_USER, TurnOutline("assistant", (), num_calls=1), TurnOutline("tool", answers=0)))
_WITHOUT_TOOL_SUPPORT = frozenset({calls_as_text, tools_as_text})


class Rendered(NamedTuple):
    text: str  # in which the caller's markers are escaped
    image_order: list[int]  # the attachments, as they follow each other in the text


class _Options(NamedTuple):
    variables: dict[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Renderer:
    def __init__(
        self,
        template: ChatTemplate,
        settings: Settings,
        codec: Codec,
        structure: StructureGuard,
        image_token: str | None,
    ) -> None:
        self._template = template
        self._settings = settings
        self._codec = codec
        self._structure = structure
        self._image_token = image_token
        self._effort = Effort(template)
        self._usual = self._rewrites_for_tools() if structure.knows_call_format else _WITHOUT_TOOL_SUPPORT
        self._learnt: LRUCache[bytes, Rewrites | None] = LRUCache(_MAX_OUTLINES)

    def render(self, request: Conversation, turns: list[Turn]) -> Rendered:
        """The model is shown only the tools that it may call."""
        offer, options, escape = read_offer(request), self._options(request), self._codec.escape_markers
        tools = [_tool(function) for function in offer.functions.values()] if offer else None
        spell_call = self._structure.call_syntax(offer).spell
        chat = Chat(escape(turns), escape(tools), spell_call, bool(offer and offer.needs_call))
        outline = Outline.of(turns, has_tools=bool(tools))
        rewrites = self._rewrites_for(outline, options, spell_call)
        if rewrites is None:  # the template's own error says why, or else the text that is missing does
            rendered = self._render(rewritten(chat, self._usual), options)
            _refuse_if_dropped(request, self._codec.unescape(rendered.text))
            return rendered
        # An outline has no schemas or arguments, and a template may fail on an unusual one.
        for attempt in (rewrites, rewrites | {tools_as_text}):
            with contextlib.suppress(Refusal):
                return self._render(rewritten(chat, attempt), options)
        return self._render(rewritten(chat, rewrites.union(SIMPLIFICATIONS)), options)

    def _options(self, request: Conversation) -> _Options:
        if request.continue_final_message and request.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true; drop one."
            raise Refusal(Code.INVALID_VALUE, message, "continue_final_message")
        hints = self._effort.variables(request.reasoning_effort)
        if request.verbosity:
            hints["verbosity"] = request.verbosity
        given = self._codec.escape_markers(hints | request.chat_template_kwargs)
        return _Options(
            self._settings.default_chat_template_kwargs | given,
            request.add_generation_prompt is not False and not request.continue_final_message,
            request.continue_final_message,
        )

    def _rewrites_for_tools(self) -> Rewrites:
        """What the template needs for even the simplest use of tools."""
        options = _Options(self._settings.default_chat_template_kwargs)
        spell_call = self._structure.call_syntax(None).spell
        ids = {named_call_ids} if self._structure.has_named_call_ids else set()
        forms = (
            frozenset({*ids, *chosen})
            for size in range(len(CALL_FORMS) + 1)
            for chosen in combinations(CALL_FORMS, size)
        )
        shows_call = self._trial(_ONE_CALL, options, spell_call)
        found = next(filter(shows_call, forms), frozenset({calls_as_text}))
        shows_tools = self._trial(Outline((_USER,), has_tools=True), options, spell_call)
        return found if shows_tools(found) else found | {tools_as_text}

    def _rewrites_for(self, outline: Outline, options: _Options, spell_call: SpellCall) -> Rewrites | None:
        key = hashlib.sha256(msgspec.msgpack.encode(outline) + repr(tuple(options)).encode()).digest()
        if key not in self._learnt:
            self._learnt[key] = self._search(outline, self._trial(outline, options, spell_call))
        return self._learnt[key]

    def _search(self, outline: Outline, is_enough: Callable[[Rewrites], bool]) -> Rewrites | None:
        """Starts from all simplifications, and leaves out each that is not needed, the largest first."""
        if is_enough(self._usual):
            return self._usual
        every = self._usual.union(SIMPLIFICATIONS)
        if _is_plain_chat(outline):  # the order of its turns is the caller's own, for the template to judge
            every -= {roles_alternating}
        # Some templates refuse their own call syntax in a turn's text, so calls stay calls if they can.
        if (
            rewrites := next(filter(is_enough, (every - {calls_as_text} | self._usual, every)), None)
        ) is None:
            return None
        for rewrite in reversed(SIMPLIFICATIONS):
            if rewrite not in self._usual and is_enough(rewrites - {rewrite}):
                rewrites -= {rewrite}
        return rewrites

    def _trial(
        self, outline: Outline, options: _Options, spell_call: SpellCall
    ) -> Callable[[Rewrites], bool]:
        probe = Probe(outline)
        chat = Chat(probe.turns, probe.tools, spell_call)
        passed: list[Chat] = []

        def is_enough(rewrites: Rewrites) -> bool:
            candidate = rewritten(chat, rewrites)
            with contextlib.suppress(Refusal):
                # Most rewrites change nothing in a given conversation, and need no second rendering.
                if candidate in passed or probe.is_whole_in(
                    self._text(candidate, options), self._image_token
                ):
                    passed[:] = [candidate]
                    return True
            return False

        return is_enough

    def _render(self, chat: Chat, options: _Options) -> Rendered:
        parts = (part for turn in chat.turns for part in turn["content"] or ())
        return Rendered(
            self._text(chat, options), [part["attachment"] for part in parts if "text" not in part]
        )

    def _text(self, chat: Chat, options: _Options) -> str:
        try:
            return self._template.render(
                chat.turns,
                options.variables,
                self._settings.chat_template_content_format,
                tools=chat.tools,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
            )
        except (Refusal, MemoryError):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            reason = self._codec.unescape(str(error))[:500]
            message = f"The model's chat template refuses these messages: {reason}"
            raise Refusal(Code.INVALID_VALUE, message, "messages") from error


def _tool(function: Function) -> dict[str, Any]:
    """Every key is present, since templates read them without checking."""
    body = {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or NO_ARGUMENTS,
    }
    return {"type": "function", "function": body}


def _is_plain_chat(outline: Outline) -> bool:
    first, *rest = outline.turns
    has_other_roles = first.role == "tool" or any(turn.role in ("system", "tool") for turn in rest)
    return not (outline.has_tools or has_other_roles or any(turn.num_calls for turn in outline.turns))


def _refuse_if_dropped(request: Conversation, prompt: str) -> None:
    for index, message in enumerate(request.messages):
        texts = [part.text or "" for part in message.content or [] if part.type == "text"]
        for text in texts + [call.function.name for call in message.tool_calls or []]:
            if text.strip() not in prompt:
                reason = (
                    f"messages[{index}] would not reach the model: its chat template leaves out "
                    f"{shown(text)}. Put it in the last user message, or start with another --chat-template."
                )
                raise Refusal(Code.INVALID_VALUE, reason, f"messages[{index}]")
