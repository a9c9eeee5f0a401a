"""Collects the rules of a Lark grammar whose markers may be special tokens."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping

from .. import lark

_LOOSE_PARTS = {"$id": "/[A-Za-z0-9]{1,9}/", "$number": "/[0-9]{1,9}/", "\n": '"\\n"?'}


class LarkWriter:
    """Each method adds the rules that it needs and returns an expression."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` is by spelling."""
        self.rules: list[str] = []
        self.marker_ids: set[int] = set()
        self._special_ids = special_ids
        self._special = re.compile("|".join(map(re.escape, sorted(special_ids, key=len)[::-1])) or "(?!)")
        self._names: dict[Hashable, str] = {}

    def rule(self, body: str) -> str:
        return self._named(body, "rule", "", lambda: body)

    def recursive_rule(self, key: Hashable, write: Callable[[], str]) -> str:
        """`write` may ask for the rule of the same key."""
        return self._named(key, "rule", "", write)

    def terminal(self, body: str) -> str:
        return self._named(("terminal", body), "TEXT", "", lambda: body)

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def is_special(self, marker: str) -> bool:
        return self._special.search(marker) is not None

    def marker(self, text: str) -> str:
        """A format's own text, in which any newline may be left out.

        It is written character by character: llguidance's lexer never backs up, so it would lose a short
        literal where a longer one begins alike.
        """
        parts = re.findall(rf"{self._special.pattern}|\$id|\$number|.", text, re.DOTALL)
        return self.rule(" ".join(map(self._part, parts))) if parts else ""

    def text_through(self, text: str, marker: str, padding: str = "") -> str:
        """Text that matches a terminal expression, then `padding` and the first marker."""
        if special := self._special.search(marker):
            lead = padding + marker[: special.start()]
            body = f"({text}) {lark.literal(lead)}" if lead else text
            return f"{self.terminal(body)} {self.marker(marker[special.start() :])}"
        body = f"({self.lacking(text, marker)}) {lark.literal(padding + marker)}"
        return self._named(("lazy", body), "rule", "[lazy]", lambda: self.terminal(body))

    def lacking(self, text: str, marker: str) -> str:
        """Text may spell a special token, since only the token itself counts as the marker."""
        if self.is_special(marker):
            return text
        return f"({text}) & ~({lark.ANY_TEXT} {lark.literal(marker)} {lark.ANY_TEXT})"

    def _part(self, part: str) -> str:
        if part in self._special_ids:
            self.marker_ids.add(self._special_ids[part])
            return f"<[{self._special_ids[part]}]>"
        return _LOOSE_PARTS.get(part) or lark.literal(part)

    def _named(self, key: Hashable, kind: str, options: str, write: Callable[[], str]) -> str:
        if key not in self._names:
            name = self._names[key] = f"{kind}_{len(self._names)}"
            body = write()
            self.rules.append(f"{name}{options}: {body}")
        return self._names[key]
