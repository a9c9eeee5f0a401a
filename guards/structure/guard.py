"""Plans a reply's structure before it is generated, and checks the reply afterwards."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from tokenizers import Tokenizer

from ...contract.errors import Code, Refusal
from ...contract.grammar_backends import Backends, CompileCache
from ...contract.model import Vocabulary
from ...contract.structure import (
    CallFormat,
    Channels,
    Expectation,
    Grammar,
    ReplyFormat,
    Tags,
    Thinking,
    ToolCall,
)
from ..apis.structure_fields import GuidedFields
from . import lark
from .answer import AnswerConstraint, BackendPreferences, as_lark, read_answer, read_preferences
from .argument_types import argument_types
from .grammars import Calls, is_enforced_fully, reply_grammar
from .model_format import ModelFormat
from .schemas import outlines
from .schemas.enforcement import EnforcedSchema, SchemaOptions, enforce
from .schemas.schema import Schema, invalid_schema, schema_text
from .tools import (
    MAX_CALLS,
    ToolOffer,
    arguments_schema,
    parameters_field,
    read_offer,
    without_invented_arguments,
)

MAX_CACHE_BYTES = 32 << 20

Result = TypeVar("Result")
Frame = Thinking | Channels | None


class Structure(NamedTuple):
    grammar: Grammar | None
    reply_format: ReplyFormat
    expectation: Expectation | None


class StructureGuard:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        chat_template: str | None,
        tool_call_parser: str | None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._backends = Backends(vocabulary, tokenizer)
        self._format = ModelFormat(
            vocabulary, tokenizer, chat_template or "", tool_call_parser, reasoning_parser
        )
        self.knows_call_format = self._format.entry is not None
        self.has_named_call_ids = "$number" in self._format.calls(needs_call=False).written_name
        self._cache: CompileCache[Any] = CompileCache(MAX_CACHE_BYTES)

    def call_syntax(self, offer: ToolOffer | None) -> CallFormat:
        """How to write a call in a prompt, where the template does not."""
        return self._format.calls_in_text(needs_call=bool(offer and offer.needs_call))

    def plan(self, request: GuidedFields, prompt_text: str | None) -> Structure:
        """`prompt_text` is the rendered chat prompt, or None for a plain completion."""
        preferences, answer, offer = read_preferences(request), read_answer(request), read_offer(request)
        frame = self._format.frame(prompt_text)
        if offer is None:
            reply_format = self._format.reply_format(frame, None)
            if answer is None:
                return Structure(None, reply_format, None)
            grammar = self._answer_grammar(answer, frame, preferences)
            return Structure(grammar, reply_format, self._answer(answer, preferences)[1])
        return self._plan_with_tools(offer, answer, frame, preferences)

    def verify(self, expectation: Expectation, content: str, tool_calls: list[ToolCall]) -> None:
        for call in tool_calls:
            if call.name not in expectation.argument_schemas and not _is_json(call.arguments):
                message = (
                    f"The arguments of the call to {call.name} are not JSON. Remove any stop that cuts the "
                    "reply, ask again, or set strict on the tool."
                )
                raise Refusal(Code.SCHEMA_VIOLATION, message, "tools")
            saved = expectation.argument_schemas.get(call.name)
            if saved and (reason := Schema.restored(saved, "tools").violation(call.arguments)):
                raise _violation(
                    f"The arguments of the call to {call.name} break its schema: {reason}", "tools"
                )
        if tool_calls:
            return
        param = expectation.param
        if expectation.needs_call:
            raise _violation("The reply ended before the tool call that tool_choice requires", "tool_choice")
        if expectation.answer_schema and (
            reason := Schema.restored(expectation.answer_schema, param).violation(content)
        ):
            raise _violation(f"The reply does not satisfy {param}: {reason}", param)
        if expectation.answer_grammar and not lark.matches(expectation.answer_grammar, content):
            raise _violation(f"The reply ended before it matched {param}", param)

    def _plan_with_tools(
        self,
        offer: ToolOffer,
        answer: AnswerConstraint | None,
        frame: Frame,
        preferences: BackendPreferences,
    ) -> Structure:
        is_enforced = offer.needs_call or offer.is_strict or offer.max_calls < MAX_CALLS or answer is not None
        call_format = msgspec.structs.replace(
            self._format.calls(needs_call=offer.needs_call),
            names=frozenset(function.name for function in offer.functions.values()),
            may_follow_text=answer is None,
            is_enforced=is_enforced,
            needs_call=offer.needs_call,
            max_calls=offer.max_calls if is_enforced else None,
        )
        types = {}
        arguments = {}
        for index, function in offer.functions.items():
            param = parameters_field(index)
            schema = arguments_schema(function, param)
            text = schema_text(schema, param)
            if not (offer.needs_call or function.strict):
                # As at OpenAI, a schema that is neither strict nor forced only advises the model.
                self._cached(Schema.checked, text, param)
                text = '{"type":"object"}'
            options = SchemaOptions(function.strict, preferences.closes_objects)
            enforced = arguments[function.name] = self._cached(enforce, text, param, options)
            if function.strict and not is_enforced_fully(call_format, enforced.lowered):
                reason = (
                    "in this model's format of calls, the top level can be held only to properties and "
                    "required; move other rules into a property, or drop strict"
                )
                raise invalid_schema(param, "#", reason)
            if isinstance(call_format.arguments, Tags):
                is_held = offer.needs_call or function.strict
                types[function.name] = argument_types(enforced.lowered if is_held else schema)
        call_format = msgspec.structs.replace(call_format, argument_types=types)
        reply_format = self._format.reply_format(frame, call_format)
        if not is_enforced:
            return Structure(None, reply_format, None)

        _refuse_fallback(preferences, "it does not serve tool calls")
        answer_lark, expected = self._answer(answer, preferences) if answer else (None, Expectation("tools"))
        schemas = {name: without_invented_arguments(found.lowered) for name, found in arguments.items()}
        calls = Calls(call_format, schemas, offer.max_calls)
        grammar = reply_grammar(
            frame, None if offer.needs_call else answer_lark, calls, self._format.marker_ids
        )
        self._cached(self._check_compiles, grammar.source.decode(), "tools")
        saved = {name: found.saved_schema for name, found in arguments.items()}
        expectation = Expectation(
            expected.param, expected.answer_schema, expected.answer_grammar, saved, offer.needs_call
        )
        return Structure(grammar, reply_format, expectation)

    def _answer(self, answer: AnswerConstraint, preferences: BackendPreferences) -> tuple[str, Expectation]:
        """The answer's Lark grammar, and what a finished answer is checked against."""
        if answer.kind == "schema":
            enforced = self._enforced(answer, preferences)
            return lark.json_grammar(enforced.lowered), Expectation(answer.param, enforced.saved_schema)
        grammar = self._cached(as_lark, answer)
        return grammar, Expectation(answer.param, answer_grammar=grammar)

    def _enforced(self, answer: AnswerConstraint, preferences: BackendPreferences) -> EnforcedSchema:
        options = answer.options._replace(closes_objects=preferences.closes_objects)
        return self._cached(enforce, answer.text, answer.param, options)

    def _answer_grammar(
        self, answer: AnswerConstraint, frame: Frame, preferences: BackendPreferences
    ) -> Grammar:
        answer_lark, _ = self._answer(answer, preferences)
        is_asked_for = preferences.backend == "outlines"
        if is_asked_for or (answer.kind == "regex" and "guidance" not in preferences.backend):
            found = self._cached(self._by_outlines, answer, frame, preferences)
            if isinstance(found, Grammar):
                return found
            _refuse_fallback(preferences, found)
        grammar = reply_grammar(frame, answer_lark, None, self._format.marker_ids)
        self._cached(self._check_compiles, grammar.source.decode(), answer.param)
        return grammar

    def _by_outlines(
        self, answer: AnswerConstraint, frame: Frame, preferences: BackendPreferences
    ) -> Grammar | str:
        """The grammar, or the reason why there is none."""
        if frame or answer.kind == "grammar":
            return "it cannot wait for a thought to end" if frame else "it does not serve grammars"
        try:
            regex = answer.text
            if answer.kind == "schema":
                regex = outlines.schema_regex(self._enforced(answer, preferences).lowered)
            is_asked_for = preferences.backend == "outlines"
            source = outlines.compiled_regex(regex, self._backends, is_asked_for=is_asked_for)
        except outlines.OutlinesUnsupported as error:
            return str(error)
        return Grammar("outlines", source.encode())

    def _check_compiles(self, source: str, param: str) -> bool:
        """Compiles with the model's own tokens, as the engine will, and takes the first step."""
        matcher = self._backends.llguidance_matcher(source)
        matcher.compute_bitmask()
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            cause = lark.summary(matcher.get_error()) or "no text satisfies it"
            message = f"{param} cannot be compiled for this model: {cause}. Simplify it."
            raise Refusal(Code.INVALID_SCHEMA, message, param)
        return True

    def _cached(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """An entry's size is estimated from its arguments: parsed JSON is about ten times its text."""
        spelled = repr((work.__name__, arguments)).encode()
        key = hashlib.sha256(spelled).digest()
        result: Result | None = self._cache.get(key)
        if result is None:
            result = work(*arguments)
            self._cache.put(key, result, 1024 + 16 * len(spelled))
        return result


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_fallback(preferences: BackendPreferences, reason: str) -> None:
    if preferences.backend == "outlines" and not preferences.may_fall_back:
        message = f"Outlines cannot serve this request: {reason}. Allow the fallback, or ask for guidance."
        raise Refusal(Code.INVALID_SCHEMA, message, "guided_decoding_backend")


def _violation(what: str, param: str) -> Refusal:
    way_out = (
        "Remove any stop that cuts the reply, ask again, or set strict to find keywords that go unenforced"
    )
    return Refusal(Code.SCHEMA_VIOLATION, f"{what}. {way_out}.", param)
