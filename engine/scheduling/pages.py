"""Allocates the pages of the KV cache, and finds those that hold a known prefix."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

OnChecked = Callable[[int, int], None]  # gets how many more kept pages were found intact, and damaged


class PageKeeper:
    """Keeps finished pages for the next engine. This one keeps none; see `kept/`."""

    keeps_parts = False  # whether it also keeps a page that is still filling

    def inherit(self, pages: range, on_checked: OnChecked) -> dict[int, bytes]:
        """The pages that earlier engines claim to have left, with their digests. The stalest come first."""
        return {}

    def check(self, digests: dict[int, bytes]) -> set[int]:
        """Which of these inherited pages hold what their digests say."""
        return set()

    def prepare(self, pages: list[int]) -> None:
        """These pages have been allocated, and will be written soon."""

    def keep(self, page: int, digest: bytes, num_tokens: int | None = None) -> None:
        """Keep this page, which is in use. It takes effect at `commit`.

        With `num_tokens`, only so many are kept, and the rest of the page must still be zero.
        """

    def commit(self) -> None: ...

    def drop(self, page: int) -> None: ...

    def hold(self, pages: list[int]) -> list[int]:
        """These finished pages are in use again. Returns those that it is not keeping."""
        return []

    def release(self, pages: list[int]) -> None:
        """These are no longer in use, and the first is the least worth keeping."""


class PagePool:
    """A page is blank, held by some sequences, or idle: held by none, but cached for the prefix in it."""

    def __init__(self, pages: range, keeper: PageKeeper | None = None) -> None:
        self.size = len(pages)
        self.keeper = keeper or PageKeeper()
        self._pages = pages
        self._blank = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._unchecked: set[int] = set()  # idle pages from an earlier engine

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.num_free / self.size if self.size else 0.0

    def inherit(self, on_checked: OnChecked) -> None:
        """Take in the kept pages, before any is allocated. `find` checks each when it is first wanted."""
        inherited = self.keeper.inherit(self._pages, on_checked)
        self._page_of = {digest: page for page, digest in inherited.items()}
        for page, digest in inherited.items():
            if self._page_of[digest] == page:
                self._digest_of[page] = digest
            else:
                self.keeper.drop(page)
        self._idle = OrderedDict.fromkeys(self._digest_of)
        self._unchecked = set(self._digest_of)
        self._blank = [page for page in self._blank if page not in self._unchecked]

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        if self._unchecked.isdisjoint(pages):
            return pages
        claims = {page: self._digest_of[page] for page in pages if page in self._unchecked}
        intact = self.keeper.check(claims)
        count = next(
            (at for at, page in enumerate(pages) if page in claims and page not in intact), len(pages)
        )
        # The pages after a damaged one may have been computed from it, whatever their checksums say.
        self.forget([page for page in pages[count:] if page in claims])
        self._unchecked -= intact
        return pages[:count]

    def take_part(self, digest: bytes) -> int | None:
        """Hold an inherited page that is only partly filled, for one sequence to fill the rest of."""
        if not (pages := self.find([digest])):
            return None
        self.hold(pages)
        del self._page_of[self._digest_of.pop(pages[0])]
        return pages[0]

    def can_supply(self, known: list[int], num_new: int) -> bool:
        return num_new + sum(page in self._idle for page in known) <= self.num_free

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        for page in self.keeper.hold(pages):
            self.keeper.keep(page, self._digest_of[page])

    def allocate(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self.forget([next(iter(self._idle))])
        pages = [self._blank.pop() for _ in range(count)]
        self._holders.update(pages)
        self.keeper.prepare(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        cached = []
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                    cached.append(page)
                else:
                    self.keeper.drop(page)
                    self._blank.append(page)
        if cached:
            self.keeper.release(cached)

    def publish(self, page: int, digest: bytes) -> None:
        """The page is held, full and finite, and is never written again."""
        if page in self._digest_of:
            return
        twin = self._page_of.get(digest)
        if twin is not None and twin in self._idle:
            self.forget([twin])  # it could be evicted while this one is still in use
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest
        self.keeper.keep(page, digest)

    def forget(self, pages: list[int]) -> None:
        """Never offer these pages' contents again, here or to a later engine."""
        for page in pages:
            self.keeper.drop(page)
            self._unchecked.discard(page)
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def forget_all(self) -> None:
        self.forget([*self._idle, *self._holders])
