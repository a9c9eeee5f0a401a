"""A schema's `pattern` and `format`, as the grammar and the final check understand them."""

import re
import warnings

from .. import lark

# Any other format is an annotation.
FORMATS = frozenset({
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
})  # fmt: skip

# llguidance allows the year 0, 29 February in any year and a 60th second. Clients' parsers do not.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "[0-9]{2}:[0-9]{2}:[0-5]"
CALENDAR_PATTERNS = {"date": f"^{_DATE}$", "date-time": f"^{_DATE}.{_CLOCK}", "time": f"^{_CLOCK}"}

_PIECE = re.compile(
    r"(?P<kept>\\[pPxu]\{\w[\w=]*\}|\\.|\{\d+(?:,\d*)?\})|\[(?P<members>(?:\\.|[^\]\\])*)\]|[{}]", re.DOTALL
)
_SET_OPERATOR = re.compile(r"(\\.)|[\[&~]", re.DOTALL)


def enforceable(pattern: str) -> str | None:
    """The pattern in a spelling that llguidance takes, if there is one."""
    for spelling in dict.fromkeys((_PIECE.sub(_respell, pattern), pattern)):
        if lark.compile_error(_grammar(spelling)) is None:
            return spelling
    return None


def python_regex(pattern: str) -> re.Pattern[str] | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return re.compile(pattern)
        except (re.error, OverflowError, RecursionError):
            return None


def is_found(pattern: str, text: str) -> bool:
    """Matches with Python's `re`, as does jsonschema, unless it lacks the syntax (such as `\\p{L}`)."""
    if compiled := python_regex(pattern):
        return compiled.search(text) is not None
    return lark.matches(_grammar(enforceable(pattern) or pattern), lark.literal(text))


def _grammar(pattern: str) -> str:
    return lark.json_grammar({"type": "string", "pattern": pattern})


def _respell(piece: re.Match[str]) -> str:
    """JavaScript reads a stray brace, or a bracket inside a class, as itself. Rust wants it escaped."""
    if piece["members"] is not None:
        return "[" + _SET_OPERATOR.sub(lambda found: found[1] or "\\" + found[0], piece["members"]) + "]"
    return piece["kept"] or "\\" + piece[0]
