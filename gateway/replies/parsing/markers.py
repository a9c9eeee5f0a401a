"""Keeps special tokens apart from text that spells them.

Inside the parser each such token is one lone surrogate, a character that no decoded text can hold.
"""

import re
from typing import TypeVar, cast

import msgspec

Value = TypeVar("Value")

_FIRST_SURROGATE = 0xD800


class Markers:
    def __init__(self, special_tokens: tuple[str, ...]) -> None:
        self.stand_ins = {token: chr(code) for code, token in enumerate(special_tokens, _FIRST_SURROGATE)}
        self._spellings = dict(enumerate(special_tokens, _FIRST_SURROGATE))
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)))

    def as_tokens(self, value: Value) -> Value:
        """A string or a format, with a stand-in wherever it spells a special token."""
        if not self.stand_ins:
            return value
        if isinstance(value, str):
            return cast(Value, self._token.sub(lambda found: self.stand_ins[found[0]], value))
        if isinstance(value, tuple):
            return cast(Value, tuple(map(self.as_tokens, value)))
        if isinstance(value, msgspec.Struct):
            return type(value)(*map(self.as_tokens, msgspec.structs.astuple(value)))
        return value

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings) if self._spellings else text

    def spelled_in_json(self, text: str) -> str:
        """Inside a JSON string, a token's quotes need escapes."""
        table = {code: msgspec.json.encode(token).decode()[1:-1] for code, token in self._spellings.items()}
        return text.translate(table) if table else text

    def removed(self, text: str) -> str:
        return text.translate(dict.fromkeys(self._spellings)) if self._spellings else text
