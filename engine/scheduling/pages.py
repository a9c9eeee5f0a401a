"""Allocates the pages of the KV cache, and finds those that hold a known prefix."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

# Padding reads and writes go here, so no pool hands it out.


class PagePool:
    """A page is blank, held by some sequences, or idle: held by none, but kept for the prefix in it."""

    def __init__(self, pages: range) -> None:
        self.size = len(pages)
        self._blank = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.num_free / self.size if self.size else 0.0

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def can_supply(self, known: list[int], num_new: int) -> bool:
        return num_new + sum(page in self._idle for page in known) <= self.num_free

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self.forget([next(iter(self._idle))])
        pages = [self._blank.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of and page not in self._digest_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def forget(self, pages: list[int]) -> None:
        """Never offer these pages' contents again."""
        for page in pages:
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
