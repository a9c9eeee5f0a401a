"""Text to token ids, such that a marker (a special token like <|im_end|>) typed by a user stays text.

Such a marker is escaped: a random number goes in after its first character, so the tokenizer misses it.
The tokenizer's normaliser then removes the number, and the characters are tokenised like any others.
"""

import re
import secrets
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from ...contract.errors import Code, Refusal, shown
from ...contract.model import Vocabulary

_SEPARATOR = "\x02"  # a character that merges with no neighbour


class Codec:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, delimiters: list[str]) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = tokenizer
        probe = tokenizer.encode("a", add_special_tokens=False).ids
        # SentencePiece spells a space before a text's first word, and drops it again when decoding.
        self.pads_first_word = (
            b"".join(map(vocabulary.spell, probe)) == f" {tokenizer.decode(probe)}".encode()
        )
        self._longest_token = max(map(len, vocabulary.token_bytes))
        # Digits, because they pass unchanged through a template's filters.
        self._escape = str(10**30 + secrets.randbelow(10**30))
        markers = [vocabulary.spell(token_id).decode() for token_id in vocabulary.special_ids]
        markers = [marker for marker in markers + delimiters if len(marker) > 1]
        # A marker may also begin at the end of one text and go on in the next.
        beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._markers = frozenset(markers)
        self._beginnings = frozenset(beginnings)
        self._lengths = sorted({len(marker) for marker in markers})
        self._first_characters = re.compile("|".join({re.escape(marker[0]) for marker in markers}) or "(?!)")

        self._unescaping_tokenizer = Tokenizer.from_str(tokenizer.to_str())
        removal = normalizers.Replace(self._escape, "")
        own = self._unescaping_tokenizer.normalizer
        self._unescaping_tokenizer.normalizer = normalizers.Sequence([removal, own]) if own else removal
        # Match markers only before normalising, since afterwards the escape is gone.
        self._unescaping_tokenizer.add_special_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in tokenizer.get_added_tokens_decoder().values()
                if token.normalized and token.content in self._markers
            ]
        )

    def escape_markers(self, value: Any) -> Any:
        """A copy of a JSON value in which no string spells a marker."""
        if isinstance(value, dict):
            return {self.escape_markers(name): self.escape_markers(member) for name, member in value.items()}
        if isinstance(value, list):
            return [self.escape_markers(item) for item in value]
        if not isinstance(value, str):
            return value
        end = len(value.rstrip())

        def escape(match: re.Match[str]) -> str:
            at = match.start()
            is_marker = any(value[at : at + length] in self._markers for length in self._lengths) or (
                end - at < self._lengths[-1] and value[at:end] in self._beginnings
            )
            return match[0] + self._escape if is_marker else match[0]

        return self._first_characters.sub(escape, value)

    def unescape(self, text: str) -> str:
        return text.replace(self._escape, "")

    def refuse_if_hopeless(self, num_characters: int, max_tokens: int, param: str) -> None:
        """Refuse, without tokenising it, a text that would not fit even if every token were the longest."""
        if num_characters > max_tokens * self._longest_token:
            raise Refusal(
                Code.CONTEXT_LENGTH_EXCEEDED,
                f"{param} has {num_characters} characters, far more than the maximum context length of "
                f"{max_tokens} tokens can hold. Shorten it.",
                param,
            )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._unescaping_tokenizer if self._escape in text else self.tokenizer
        token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return token_ids

    def encode_within_text(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        lead, joined = (
            self.encode(each, add_special_tokens=False) for each in (_SEPARATOR, _SEPARATOR + text)
        )
        if joined[: len(lead)] == lead:
            return joined[len(lead) :]
        return self.encode(text, add_special_tokens=False)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The character at which each of the text's tokens begins."""
        starts, end = [], 0
        for first, last in self.tokenizer.encode(text, add_special_tokens=add_special_tokens).offsets:
            # Some tokenizers leave a token's space out of its span, and an added token spans (0, 0).
            starts.append(min(first, end) if last else end)
            end = max(end, last)
        return starts


def check_token_ids(token_ids: list[int], limit: int, param: str) -> None:
    if token_ids and not (min(token_ids) >= 0 and max(token_ids) < limit):
        stray = next(token_id for token_id in token_ids if not 0 <= token_id < limit)
        raise Refusal(
            Code.TOKEN_ID_OUT_OF_RANGE,
            f"{param} holds the token id {shown(stray)}, but here it must be from 0 to {limit - 1}. "
            "POST /tokenize gives this model's ids.",
            param,
        )
