"""Turns a job's grammar into a mask of the tokens that may come next.

A back end only follows the text. `Matcher` owns the rules about the vocabulary: how wide a mask is, which
tokens count as text, and where a reply may end. Its state is a function of the grammar and the tokens so far.
"""

import threading
from collections.abc import Iterable
from typing import Protocol

import numpy as np
import outlines_core  # type: ignore[import-untyped]
from llguidance import LLMatcher
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ...contract.grammar_backends import Backends, CompileCache
from ...contract.model import Vocabulary
from ...contract.structure import Grammar

MAX_CACHE_BYTES = 128 << 20

_DEAD_END = "No token of this model can continue the reply within the constraint."

Mask = NDArray[np.bool_]
Bitmask = NDArray[np.uint8]  # eight tokens a byte, the lowest id in the lowest bit


def pack_bits(token_ids: Iterable[int], num_logits: int) -> Bitmask:
    mask = np.zeros(num_logits, np.bool_)
    mask[np.fromiter(token_ids, np.int64)] = True
    return np.packbits(mask, bitorder="little")


class GrammarError(Exception):
    """One request's grammar cannot go on. The engine is unharmed."""


class _Walker(Protocol):
    """A position in a compiled grammar."""

    def fresh(self) -> "_Walker":
        """An independent copy of a walker that has not moved."""

    def bitmask(self) -> bytes: ...

    def advance(self, token_id: int) -> None: ...

    def may_end(self) -> bool: ...


class Matcher:
    def __init__(self, walker: _Walker, usable: Mask, end_ids: list[int]) -> None:
        self._walker = walker
        self._usable = usable
        self._end_ids = end_ids
        self._has_ended = False
        self._step: tuple[Bitmask, bool] | None = None  # the mask, and whether it allows any more text

    def fresh(self) -> "Matcher":
        """An independent copy of a matcher that has seen no token."""
        copy = Matcher(self._walker.fresh(), self._usable, self._end_ids)
        copy._step = self._step
        return copy

    def allowed(self) -> Mask:
        """One flag for each logit."""
        return np.unpackbits(self.bitmask(), count=len(self._usable), bitorder="little").view(np.bool_)

    def bitmask(self) -> Bitmask:
        mask, has_text = self._current_step()
        if not has_text and not (self._end_ids and self._may_end()):
            raise GrammarError(_DEAD_END)
        return mask

    def accept(self, token_id: int) -> None:
        if token_id in self._end_ids and self._may_end():
            self._has_ended = True
        elif not self._has_ended and 0 <= token_id < len(self._usable) and self._usable[token_id]:
            self._walker.advance(token_id)
        else:
            raise GrammarError(f"The constraint does not allow token {token_id} here.")
        self._step = None

    @property
    def is_finished(self) -> bool:
        """The text is complete and nothing may follow it."""
        return self._may_end() and not self._current_step()[1]

    def _may_end(self) -> bool:
        return self._has_ended or self._walker.may_end()

    def _current_step(self) -> tuple[Bitmask, bool]:
        if self._step is None:
            may_end = self._may_end()
            bits = np.frombuffer(b"\0" if self._has_ended else self._walker.bitmask(), np.uint8)
            # `count` cuts or pads with zeros, so the width is the logits' whatever the tokenizer's size.
            mask = np.unpackbits(bits, count=len(self._usable), bitorder="little").view(np.bool_)
            mask &= self._usable
            has_text = bool(mask.any())
            if may_end:
                mask[self._end_ids] = True
            self._step = np.packbits(mask, bitorder="little"), has_text
        return self._step


class GrammarRuntime:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self._backends = Backends(vocabulary, tokenizer)
        self._end_ids = [token_id for token_id in vocabulary.end_ids if token_id < vocabulary.num_sampleable]
        self._is_text = np.zeros(vocabulary.num_logits, np.bool_)
        self._is_text[list(self._backends.text_tokens)] = True
        self._cache: CompileCache[Matcher] = CompileCache(MAX_CACHE_BYTES)
        self._cache_lock = threading.Lock()

    def compiled(self, grammar: Grammar) -> Matcher | None:
        with self._cache_lock:
            return self._cache.get(grammar)

    def compile(self, grammar: Grammar) -> Matcher:
        """A shared matcher to take `fresh` copies of. This can take seconds, most of them without the GIL."""
        if start := self.compiled(grammar):
            return start
        usable = self._is_text.copy()
        usable[list(grammar.marker_ids)] = True
        walker, num_bytes = self._walker(grammar)
        start = Matcher(walker, usable, self._end_ids)
        # The first mask is the slowest, so it is computed here, once for all choices.
        if not start.is_finished:
            start.bitmask()
        with self._cache_lock:
            self._cache.put(grammar, start, num_bytes + 2 * usable.nbytes)
        return start

    def matcher(self, grammar: Grammar, output_ids: list[int]) -> Matcher:
        """A matcher that has seen `output_ids`, however long that takes."""
        matcher = self.compile(grammar).fresh()
        for token_id in output_ids:
            matcher.accept(token_id)
        if not matcher.is_finished:
            matcher.bitmask()
        return matcher

    def _walker(self, grammar: Grammar) -> tuple[_Walker, int]:
        """Neither library reports its memory use, so the sizes are generous estimates."""
        source = grammar.source.decode()
        if grammar.backend == "llguidance":
            walker = _GuidanceWalker(self._backends.llguidance_matcher(source))
            return walker, (2 << 20) + 200 * len(source)
        try:
            automaton = self._backends.automaton(source)
            index = self._backends.outlines_index(automaton)
        except ValueError as error:
            raise GrammarError(f"Outlines cannot compile the constraint: {error}") from error
        width = self._backends.end_id + 1
        num_bytes = 16 * automaton.num_moves + automaton.num_states * width // 8
        return _OutlinesWalker(index, width, {}), num_bytes


class _GuidanceWalker:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def fresh(self) -> "_GuidanceWalker":
        return _GuidanceWalker(self._matcher.deep_copy())

    def bitmask(self) -> bytes:
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:200]
            if cause == "NoExtensionBias":
                raise GrammarError(_DEAD_END)
            raise GrammarError(f"The constraint cannot be followed any further ({cause}).")


class _OutlinesWalker:
    def __init__(self, index: outlines_core.Index, width: int, masks: dict[int, bytes]) -> None:
        self._index = index
        self._guide = outlines_core.Guide(index, max_rollback=0)
        self._width = width
        self._masks = masks  # by state, shared by all walkers of this index; the guards bound the states

    def fresh(self) -> "_OutlinesWalker":
        return _OutlinesWalker(self._index, self._width, self._masks)

    def bitmask(self) -> bytes:
        state = self._guide.get_state()
        if state not in self._masks:
            words = np.zeros(-(-self._width // 32), "<u4")
            self._guide.write_mask_into(words.ctypes.data, words.size, words.itemsize)
            self._masks[state] = words.tobytes()
        return self._masks[state]

    def advance(self, token_id: int) -> None:
        try:
            self._guide.advance(token_id, return_tokens=False)
        except ValueError as error:
            raise GrammarError(f"The constraint does not allow token {token_id} here.") from error

    def may_end(self) -> bool:
        return bool(self._guide.is_finished())
