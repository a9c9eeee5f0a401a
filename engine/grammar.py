"""Turns a job's grammar into a mask of the tokens that may come next.

A back end only follows the text. `Matcher` owns the rules about the vocabulary: how wide a mask is, which
tokens count as text, and where a reply may end. Its state is a function of the grammar and the tokens so far.
"""

import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
import outlines_core  # type: ignore[import-untyped]
from llguidance import LLMatcher
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..contract.grammar_backends import Backends, CompileCache
from ..contract.model import Vocabulary
from ..contract.structure import Grammar

MAX_CACHE_BYTES = 128 << 20
# llguidance's own budgets let an ambiguous grammar grow slower with every token, and the batch waits for it.
# So a reply earns processor time by the token, and may save up some. An ordinary mask takes 0.1 ms.
ALLOWANCE_PER_TOKEN_S = 0.025
MAX_ALLOWANCE_S = 1.0

_DEAD_END = "No token of this model can continue the reply within the constraint."

Mask = NDArray[np.bool_]
Result = TypeVar("Result")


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
        self._step: tuple[Mask, bool] | None = None  # the mask, and whether it allows any more text

    def allowed(self) -> Mask:
        """One flag for each logit."""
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

    def _current_step(self) -> tuple[Mask, bool]:
        if self._step is None:
            may_end = self._may_end()
            bits = np.frombuffer(b"\0" if self._has_ended else self._walker.bitmask(), np.uint8)
            # `count` cuts or pads with zeros, so the width is the logits' whatever the tokenizer's size.
            mask = np.unpackbits(bits, count=len(self._usable), bitorder="little").view(np.bool_)
            mask &= self._usable
            has_text = bool(mask.any())
            if may_end:
                mask[self._end_ids] = True
            self._step = mask, has_text
        return self._step


class GrammarRuntime:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self._backends = Backends(vocabulary, tokenizer)
        self._end_ids = [token_id for token_id in vocabulary.end_ids if token_id < vocabulary.num_sampleable]
        self._is_text = np.zeros(vocabulary.num_logits, np.bool_)
        self._is_text[list(self._backends.text_tokens)] = True
        self._cache: CompileCache[_Walker] = CompileCache(MAX_CACHE_BYTES)
        self._cache_lock = threading.Lock()

    def matcher(self, grammar: Grammar, output_ids: list[int]) -> Matcher:
        """A matcher that has seen `output_ids`. Compiling can take a second, most of it without the GIL."""
        usable = self._is_text.copy()
        usable[list(grammar.marker_ids)] = True
        matcher = Matcher(self._walker(grammar), usable, self._end_ids)
        for token_id in output_ids:
            matcher.accept(token_id)
        # The first mask is the dearest, so it is paid for here and not in a step.
        if not matcher.is_finished:
            matcher.allowed()
        return matcher

    def _walker(self, grammar: Grammar) -> _Walker:
        with self._cache_lock:
            start = self._cache.get(grammar)
        if start is None:
            start, num_bytes = self._compile(grammar)
            with self._cache_lock:
                self._cache.put(grammar, start, num_bytes)
        return start.fresh()

    def _compile(self, grammar: Grammar) -> tuple[_Walker, int]:
        """Neither library tells its memory, so the sizes are generous estimates."""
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
        self._allowance_s = MAX_ALLOWANCE_S
        self._check()

    def fresh(self) -> "_GuidanceWalker":
        return _GuidanceWalker(self._matcher.deep_copy())

    def bitmask(self) -> bytes:
        return self._charged(self._matcher.compute_bitmask)

    def advance(self, token_id: int) -> None:
        self._allowance_s = min(self._allowance_s + ALLOWANCE_PER_TOKEN_S, MAX_ALLOWANCE_S)
        self._charged(lambda: self._matcher.consume_token(token_id))

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def _charged(self, work: Callable[[], Result]) -> Result:
        start_s = time.thread_time()  # not the wall clock, so that a busy machine fails nobody
        result = work()
        self._allowance_s -= time.thread_time() - start_s
        self._check()
        if self._allowance_s < 0:
            raise GrammarError(
                f"The constraint takes more than {ALLOWANCE_PER_TOKEN_S * 1000:.0f} ms a token to follow. "
                "Make it simpler or less ambiguous."
            )
        return result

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
        self._masks = masks  # by state, shared by all who walk this index; the guards bound the states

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
