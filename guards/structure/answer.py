"""Finds, among the many fields that can state it, the one constraint on a reply's answer."""

import re
from typing import Any, Literal, NamedTuple

from llguidance.gbnf_to_lark import any_to_lark

from ...contract.errors import Code, Refusal, shown
from ..apis.structure_fields import GuidedFields, ResponseFormat, StructuredOutputs
from . import lark
from .schemas.enforcement import SchemaOptions
from .schemas.schema import MAX_SCHEMA_BYTES, schema_text

_BACKENDS = ("auto", "guidance", "llguidance", "lm-format-enforcer", "outlines", "xgrammar")
_BACKEND_OPTIONS = ("no-fallback", "disable-any-whitespace", "no-additional-properties")
_ANY_OBJECT = {"type": "object"}
_LARK_NOISE = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|#.*|/(?:\\.|[^/\\\n])+/')
_LARK_TOKEN = re.compile(r"<[^\s<>]+>")


class AnswerConstraint(NamedTuple):
    kind: Literal["schema", "regex", "grammar"]
    text: str  # JSON, a regex or Lark
    param: str
    options: SchemaOptions = SchemaOptions(needs_patterns=True)


class BackendPreferences(NamedTuple):
    backend: str
    may_fall_back: bool
    closes_objects: bool


def read_preferences(request: GuidedFields) -> BackendPreferences:
    backend, _, listed = (request.guided_decoding_backend or "auto").partition(":")
    options = listed.split(",") if listed else []
    if backend not in _BACKENDS or not set(options) <= set(_BACKEND_OPTIONS):
        raise Refusal(
            Code.INVALID_VALUE,
            f"guided_decoding_backend is {shown(request.guided_decoding_backend)}. Use one of "
            f"{', '.join(_BACKENDS)}, with any of {', '.join(_BACKEND_OPTIONS)} after a colon.",
            "guided_decoding_backend",
        )
    outputs = request.structured_outputs or StructuredOutputs.model_validate({})
    return BackendPreferences(
        backend,
        may_fall_back=not (outputs.disable_fallback or "no-fallback" in options),
        closes_objects=outputs.disable_additional_properties or "no-additional-properties" in options,
    )


def read_answer(request: GuidedFields) -> AnswerConstraint | None:
    outputs = request.structured_outputs or StructuredOutputs.model_validate({})
    _refuse_unsupported(request, outputs)
    fields: list[tuple[Any, str, Any]] = [
        (_from_response_format, "response_format", request.response_format),
        (_from_schema, "structured_outputs.json", outputs.json_schema),
        (_from_schema, "structured_outputs.json_object", _ANY_OBJECT if outputs.json_object else None),
        (_from_regex, "structured_outputs.regex", outputs.regex),
        (_from_choices, "structured_outputs.choice", outputs.choice),
        (_from_grammar, "structured_outputs.grammar", outputs.grammar),
        (_from_schema, "guided_json", request.guided_json),
        (_from_regex, "guided_regex", request.guided_regex),
        (_from_choices, "guided_choice", request.guided_choice),
        (_from_grammar, "guided_grammar", request.guided_grammar),
    ]
    answers: list[AnswerConstraint] = [
        answer for read, param, given in fields if given is not None and (answer := read(given, param))
    ]
    # Clients that must work with several servers say json_object and give the schema in vLLM's field.
    if len(answers) == 2 and answers[0].param == "response_format" and answers[1].kind == "schema":
        answers = answers[1:]
    if len(answers) > 1:
        message = f"{answers[0].param} and {answers[1].param} both constrain the reply. Send only one."
        raise Refusal(Code.INVALID_VALUE, message, answers[1].param)
    return answers[0] if answers else None


def _refuse_unsupported(request: GuidedFields, outputs: StructuredOutputs) -> None:
    whitespace = "JSON gets at most one space after a comma or colon. For another layout, send a grammar."
    tags = "Use tools with tool_choice, or a grammar."
    is_tag_format = request.response_format and request.response_format.type == "structural_tag"
    for param, given, way_out in (
        ("guided_whitespace_pattern", request.guided_whitespace_pattern, whitespace),
        ("structured_outputs.whitespace_pattern", outputs.whitespace_pattern, whitespace),
        ("structural_tag", request.structural_tag, tags),
        ("structured_outputs.structural_tag", outputs.structural_tag, tags),
        ("response_format.type", "structural_tag" if is_tag_format else None, tags),
    ):
        if given is not None:
            message = f"{param} is {shown(given)}, which is not supported. {way_out}"
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, param)
    if outputs.model_extra:
        param = f"structured_outputs.{shown(next(iter(outputs.model_extra)))[1:-1]}"
        message = f"{param} is not known. Use json, json_object, regex, choice or grammar."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, param)


def _from_response_format(given: ResponseFormat, param: str) -> AnswerConstraint | None:
    named = given.json_schema
    if given.type == "text":
        if named is None and given.body is None:
            return None
        message = "response_format has a schema but its type is text. Set the type to json_schema."
        raise Refusal(Code.INVALID_VALUE, message, f"{param}.type")
    if named is not None:
        answer = _from_schema(named.body, f"{param}.json_schema.schema")
        return answer._replace(options=answer.options._replace(is_strict=named.strict))
    if given.body is not None:
        return _from_schema(given.body, f"{param}.schema")
    if given.type == "json_object":
        return _from_schema(_ANY_OBJECT, param)
    message = 'response_format of type json_schema needs "json_schema": {"name": ..., "schema": {...}}.'
    raise Refusal(Code.INVALID_VALUE, message, f"{param}.json_schema")


def _from_schema(given: Any, param: str) -> AnswerConstraint:
    return AnswerConstraint("schema", schema_text(given, param), param)


def _from_regex(given: str, param: str) -> AnswerConstraint:
    return AnswerConstraint("regex", _bounded(given, param), param)


def _from_choices(given: list[str], param: str) -> AnswerConstraint:
    return _from_regex("|".join(map(_escaped, given)), param)


def _from_grammar(given: str, param: str) -> AnswerConstraint:
    text = _bounded(given, param)
    try:
        grammar = any_to_lark(text)
    except Exception as error:  # the converter raises the base class itself
        message = f"{param} is neither Lark with a start rule nor GBNF with a root rule: {str(error)[:300]}"
        raise Refusal(Code.INVALID_SCHEMA, message, param) from None
    if token := _LARK_TOKEN.search(_LARK_NOISE.sub("", grammar)):
        message = f"{param} names the token {shown(token[0])}. A grammar may describe only text."
        raise Refusal(Code.INVALID_SCHEMA, message, param)
    return AnswerConstraint("grammar", grammar, param)


def as_lark(answer: AnswerConstraint) -> str:
    """A regex or grammar as a Lark grammar that is known to compile."""
    grammar = f"start: {lark.regex(answer.text)}" if answer.kind == "regex" else answer.text
    if error := lark.compile_error(grammar):
        hint = " A regex has Rust's syntax: no lookaround or backreference." if answer.kind == "regex" else ""
        raise Refusal(Code.INVALID_SCHEMA, f"{answer.param} cannot be compiled: {error}.{hint}", answer.param)
    return grammar


def _escaped(choice: str) -> str:
    return re.sub(r"[\x00-\x1f!-/:-@\[-^`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", choice)


def _bounded(text: str, param: str) -> str:
    try:
        num_bytes = len(text.encode())
    except UnicodeEncodeError:
        raise Refusal(Code.INVALID_VALUE, f"{param} holds a lone surrogate. Remove it.", param) from None
    if num_bytes > MAX_SCHEMA_BYTES:
        message = f"{param} takes {num_bytes} bytes and the limit is {MAX_SCHEMA_BYTES}. Send a smaller one."
        raise Refusal(Code.INVALID_SCHEMA, message, param)
    return text
