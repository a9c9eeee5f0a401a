"""Writes grammars in llguidance's dialect of Lark, and tries them on bytes, apart from any model."""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from ...contract.grammar_backends import LIMITS

ANY_TEXT = "/(?s:.*)/"

# The only whitespace is one optional space after a comma or colon, so a model cannot loop on blank lines.
_JSON_OPTIONS = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}
_BYTES = LLTokenizer("byte")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/"


def json_value(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {json_value(schema)}"


def compile_error(grammar: str) -> str | None:
    matcher = _matcher(grammar)
    return summary(matcher.get_error()) if matcher.is_error() else None


def summary(error: str) -> str:
    """The cause alone: llguidance goes on to quote our grammar, which the caller never saw."""
    cause = re.split(r"\n\s*(?:\d+ \||while processing)", error)[0]
    cause = re.sub(r"^at 1\(\d+\): (failed to compile JSON schema: )?", "", cause)
    return " ".join(cause.split())[:300]


def matches(grammar: str, text: str) -> bool:
    return _accepts(_matcher(grammar), text)


def has_format(name: str, text: str) -> bool:
    return _accepts(_format_matcher(name).deep_copy(), literal(text))


@functools.lru_cache(maxsize=16)
def _format_matcher(name: str) -> LLMatcher:
    return _matcher(json_grammar({"type": "string", "format": name}))


def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_BYTES, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS)


def _accepts(matcher: LLMatcher, text: str) -> bool:
    return matcher.consume_tokens(list(text.encode(errors="surrogatepass"))) and matcher.is_accepting()
