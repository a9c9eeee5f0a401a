"""The two grammar libraries, set up once so that a guard compiles exactly what the engine will run.

The gateway process does not import this. Nothing here starts a thread, so a fork may follow.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

import outlines_core  # type: ignore[import-untyped]
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from .model import Vocabulary

# The default limits keep a mask to tens of milliseconds. Verbose errors are off because they quote the reply.
LIMITS = LLParserLimits(verbose_errors=False)

_BYTES = outlines_core.Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)})

Value = TypeVar("Value")


class Automaton(NamedTuple):
    """A regex over bytes, which is cheap to build and tells what its index over tokens would cost."""

    regex: str
    tokens: dict[bytes, list[int]]
    num_states: int
    num_moves: int  # at most this many pairs of state and token


class Backends:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self.text_tokens = _text_tokens(vocabulary)
        # Both libraries want one end token and a model may have none or several, so they get a made-up one.
        self.end_id = vocabulary.num_sampleable
        self._llguidance = LLTokenizer(TokenizerWrapper(_Encoder(self.text_tokens, self.end_id, tokenizer)))

    def llguidance_matcher(self, source: str) -> LLMatcher:
        """Never raises. Check `is_error()` on the result."""
        return LLMatcher(self._llguidance, source, log_level=0, limits=LIMITS)

    def automaton(self, regex: str) -> Automaton:
        """Raises ValueError for a regex that Outlines cannot compile."""
        states = outlines_core.Index(regex, _BYTES).get_transitions().values()
        # Outlines tries every token in every state, so it gets only those spelled with the regex's bytes.
        alphabet = bytes({byte for moves in states for byte in moves if byte < 256})
        tokens = defaultdict(list)
        for token_id, spelling in self.text_tokens.items():
            if not spelling.lstrip(alphabet):
                tokens[spelling].append(token_id)
        num_starting_with = Counter(spelling[0] for spelling in tokens)
        num_moves = sum(num_starting_with[byte] for moves in states for byte in moves)
        return Automaton(regex, dict(tokens), len(states), num_moves)

    def outlines_index(self, automaton: Automaton) -> outlines_core.Index:
        """Raises ValueError if the model's tokens cannot spell any match."""
        return outlines_core.Index(automaton.regex, outlines_core.Vocabulary(self.end_id, automaton.tokens))


def _text_tokens(vocabulary: Vocabulary) -> dict[int, bytes]:
    markers = vocabulary.special_ids.union(vocabulary.end_ids)
    return {
        token_id: spelling
        for token_id, spelling in enumerate(vocabulary.token_bytes[: vocabulary.num_sampleable])
        # No UTF-8 text holds 0xFF, and llguidance marks special tokens with it.
        if spelling and token_id not in markers and b"\xff" not in spelling
    }


class _Encoder:
    """llguidance asks how to tokenise text that the grammar forces, so the model sees its usual tokens."""

    bos_token_id = None

    def __init__(self, text_tokens: dict[int, bytes], end_id: int, tokenizer: Tokenizer) -> None:
        self.eos_token_id = end_id
        self.special_token_ids = [token_id for token_id in range(end_id + 1) if token_id not in text_tokens]
        self.tokens = [text_tokens.get(token_id) or b"<[%d]>" % token_id for token_id in range(end_id + 1)]
        self._text_tokens = text_tokens
        self._id_of_byte = {text[0]: token_id for token_id, text in text_tokens.items() if len(text) == 1}
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        # SentencePiece puts a space before the first word; a newline in front takes that space instead.
        for lead in ("", "\n"):
            token_ids = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False).ids
            if (tail := self._tail_spelling(token_ids, text)) is not None:
                return tail
        # The text spells a special token, or the tokenizer normalises it into something else.
        spelled = []
        for byte in text:
            if byte not in self._id_of_byte:
                break
            spelled.append(self._id_of_byte[byte])
        return spelled

    def _tail_spelling(self, token_ids: list[int], text: bytes) -> list[int] | None:
        end, first = len(text), len(token_ids)
        while end and first:
            first -= 1
            spelling = self._text_tokens.get(token_ids[first])
            if spelling is None or not text.endswith(spelling, 0, end):
                return None
            end -= len(spelling)
        return None if end else token_ids[first:]


class CompileCache(Generic[Value]):
    """An LRU cache whose callers estimate each entry's size, since compiled objects do not report theirs."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(max_bytes, getsizeof=itemgetter(1))

    @property
    def num_bytes(self) -> float:
        return self._entries.currsize

    def get(self, key: Hashable) -> Value | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: Value, num_bytes: int) -> None:
        if num_bytes <= self._entries.maxsize:
            self._entries[key] = value, num_bytes
