"""A schema's string as a terminal of raw text, for formats that neither quote nor escape it."""

import re

from .. import lark
from ..argument_types import Branch

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"  # the schema's lowering adds the calendar as a pattern
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_MINUTE})"
_DATE_SPAN = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_CLOCK_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_URL_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"

# llguidance knows formats only inside JSON. These allow the usual forms of each, and nothing invalid.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DATE_SPAN}({_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uri": f"[a-z][a-z0-9+.-]*://[a-zA-Z0-9.-]*(:[0-9]+)?([/?]{_URL_TEXT})?(#{_URL_TEXT})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_START_ANCHOR = re.compile(r"(?<![\[\\])\^")
_END_ANCHOR = re.compile(r"(?<!\\)\$")


def raw_string(branch: Branch) -> str:
    conditions = [lark.regex(_FORMATS[name]) for name in branch.all_of("format")]
    conditions += map(_found_anywhere, branch.all_of("pattern"))
    if (values := branch.values) is not None:
        conditions.append(" | ".join(map(lark.literal, values)))
    if branch.keywords & {"minLength", "maxLength"}:
        fewest, most = max(branch.all_of("minLength"), default=0), min(branch.all_of("maxLength"), default="")
        conditions.append(f"/(?s:.{{{fewest},{most}}})/")
    return " & ".join(f"({condition})" for condition in conditions) or lark.ANY_TEXT


def _found_anywhere(pattern: str) -> str:
    """An anchor in one alternative is taken to hold for all, which can only allow less."""
    before = "" if _START_ANCHOR.search(pattern) else lark.ANY_TEXT
    after = "" if _END_ANCHOR.search(pattern) else lark.ANY_TEXT
    return f"{before} {lark.regex(pattern)} {after}"
