"""Finds the tokens that would complete a bad word, at a cost that does not grow with the number of words."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Word = tuple[int, ...]


class BadWords:
    """A word's prefix is all of its tokens but the last, which is its ending."""

    def __init__(self, words: tuple[Word, ...]) -> None:
        endings: defaultdict[Word, list[int]] = defaultdict(list)
        for word in words:
            endings[word[:-1]].append(word[-1])
        self._endings = {prefix: np.array(ids, np.int64) for prefix, ids in endings.items()}
        self._prefix_lengths: dict[int, set[int]] = {}  # by the prefix's last token
        for prefix in filter(None, endings):
            self._prefix_lengths.setdefault(prefix[-1], set()).add(len(prefix))

    def banned_after(self, token_ids: list[int], num_output_tokens: int) -> Iterator[NDArray[np.int64]]:
        """A word that begins in the prompt does not count."""
        for length in (0, *self._prefix_lengths.get(token_ids[-1], ())):
            if length <= num_output_tokens:
                prefix = tuple(token_ids[len(token_ids) - length :])
                if (endings := self._endings.get(prefix)) is not None:
                    yield endings


@lru_cache(maxsize=4)
def index_bad_words(words: tuple[Word, ...]) -> BadWords:
    """Cached, so that the choices of a request share one index."""
    return BadWords(words)
