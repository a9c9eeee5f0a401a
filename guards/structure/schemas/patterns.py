"""A schema's `pattern` and `format`, as the grammar and the final check understand them.

A pattern is ECMAScript's. The grammar reads Rust's dialect, so a pattern is first respelled in what the two
share, and both the grammar and the final check use that spelling.
"""

import contextlib
import functools
import re

import regress

from .. import lark

# Any other format is an annotation.
FORMATS = frozenset({
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
})  # fmt: skip

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "[0-9]{2}:[0-9]{2}:[0-5]"
# llguidance allows the year 0, 29 February in any year, a 60th second and names of any length.
# Clients' parsers do not.
FORMAT_PATTERNS = {
    "date": (f"^{_DATE}$",),
    "date-time": (f"^{_DATE}.{_CLOCK}",),
    "time": (f"^{_CLOCK}",),
    "hostname": ("^[!-~]{1,253}$",),
    "email": ("^[ -~]{1,254}$", r"^[^@]{1,64}@[^.]{1,63}(?:\.[^.]{1,63})*$"),
}

_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # a surrogate pair
    r"|\\[pPxu]\{[\w=]+\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[A-Za-z]|\\."
)
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{\d+(?:,\d*)?\}}|\(\?<?[=!]|\(\?P<|.", re.DOTALL)
_SET_ESCAPE = r"\\[dDsSwW]|\\[pP]\{[\w=]+\}"
_MEMBER = re.compile(rf"({_SET_ESCAPE})|({_ESCAPE}|.)(?:-(?!{_SET_ESCAPE})({_ESCAPE}|.))?", re.DOTALL)
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)(.*)", re.DOTALL)
_DOT_ALL = re.compile(r"\(\?[im]*s")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_ANY = r"\x00-\u{10ffff}"
_SETS = {
    r"\d": "0-9",
    r"\D": r"\x00-\x2f\x3a-\u{10ffff}",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\u{10ffff}",
    r"\s": r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    r"\S": (
        r"\x00-\x08\x0e-\x1f\x21-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e"
        r"\u2060-\u2fff\u3001-\ufefe\uff00-\u{10ffff}"
    ),
}
_RESPELLED = {
    **{escape: f"[{members}]" for escape, members in _SETS.items()},
    **{stray: "\\" + stray for stray in "{}]"},
    ".": r"[^\n\r\u2028\u2029]",
    "[^]": f"[{_ANY}]",
    "[]": f"[^{_ANY}]",
    # Not ECMAScript, but schemas made from Python's or Ruby's patterns have them.
    "(?P<": "(?<",
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
}


def enforceable(pattern: str) -> str | None:
    """The pattern in a spelling that llguidance takes, if there is one."""
    spelling = _respelled(pattern)
    return spelling if lark.compile_error(_grammar(spelling)) is None else None


def without_assertions(pattern: str) -> str | None:
    """An enforceable pattern that matches all that this one does: it lacks lookaround and word boundaries."""
    kept, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOKAROUNDS:
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return enforceable("".join(kept))


def is_valid(pattern: str) -> bool:
    return _compiled(pattern) is not None or enforceable(pattern) is not None


def is_found(pattern: str, text: str) -> bool:
    text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
    if compiled := _compiled(pattern):
        return compiled.find(text) is not None
    return lark.matches(_grammar(_respelled(pattern)), lark.literal(text))  # Rust's own, such as \p{Greek}


@functools.lru_cache(maxsize=64)
def _compiled(pattern: str) -> regress.Regex | None:
    with contextlib.suppress(regress.RegressError):
        return regress.Regex(_respelled(pattern), "u")
    return None


def _grammar(pattern: str) -> str:
    return lark.json_grammar({"type": "string", "pattern": pattern})


def _respelled(pattern: str) -> str:
    if flagged := _LEADING_FLAGS.fullmatch(pattern):
        pattern = f"(?{flagged[1]}:{flagged[2]})"
    table = _RESPELLED | {".": "."} if _DOT_ALL.search(pattern) else _RESPELLED

    def respell(found: re.Match[str]) -> str:
        token = found[0]
        if token in table:
            return table[token]
        if token.startswith("[") and len(token) > 1:
            opener = "[^" if token.startswith("[^") else "["
            return opener + _MEMBER.sub(_respelled_member, token[len(opener) : -1]) + "]"
        return _character(token) if token.startswith("\\") else token

    return _TOKEN.sub(respell, pattern)


def _respelled_member(found: re.Match[str]) -> str:
    if found[1]:
        return _SETS.get(found[1], found[1])
    return "-".join(r"\x08" if end == r"\b" else _character(end) for end in found.groups()[1:] if end)


def _character(token: str) -> str:
    """By its number, wherever the dialects disagree on how to write it."""
    if len(token) == 12 and token[6] == "\\":
        code = ord(bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be"))
    elif len(token) == 3 and token[1] == "c":
        code = ord(token[2]) % 32
    elif token == r"\0":
        code = 0
    elif len(token) <= 2 and not token[-1].isalnum():
        code = ord(token[-1])
    elif len(token) == 2 and token[1] not in "123456789bBfknpPrtv":
        return token[1]  # an escaped letter with no meaning is that letter
    else:
        return token
    return f"\\x{code:02x}" if code < 256 else f"\\u{{{code:x}}}"
