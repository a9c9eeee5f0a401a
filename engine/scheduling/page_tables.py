"""Which pages a sequence holds, and which of them the prefix cache offers to later ones.

Layers are in groups, and a sequence has a table of pages for each. A group with a window gives back the pages
that have slid out of it, and leaves the null page in their place.

Recurrent state is in pages too, two slots of them. A step reads one and writes the other, so a step that
fails can be repeated. The state at the end of a page is a checkpoint: it is published, and never written
again. A prefix can be reused up to its last checkpoint.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from ...contract.model import Capacity
from ..kernels.kv_pool import NULL_PAGE
from .pages import PagePool
from .sequence import Sequence

# A page that is still filling is kept this often, since computing all of it takes several decode steps' time.
_TOKENS_BETWEEN_KEEPS = 4


class Prefix(NamedTuple):
    """What the cache has of a sequence."""

    num_pages: int  # so many pages' tokens need not be computed
    num_shared_pages: int  # an earlier sequence had so many too, though their checkpoint may be missing
    tables: list[list[int]]
    state: list[int]

    @property
    def pages(self) -> list[int]:
        return _real_pages(self.tables) + self.state


class PageTables:
    def __init__(self, capacity: Capacity, pool: PagePool, num_draft_tokens: int) -> None:
        self._capacity, self._pool = capacity, pool
        self._page_size = capacity.page_size
        self._windows, self._state_pages = capacity.layout.windows, capacity.layout.state_pages
        self._num_draft_tokens = num_draft_tokens
        # Rejected drafts leave their keys in the rest of the page, which must be zero.
        self._keeps_parts = pool.keeper.keeps_parts and capacity.layout.has_one_table and not num_draft_tokens

    def find(self, digests: list[bytes]) -> Prefix:
        """The longest prefix for which every layer has what it needs to go on."""
        whole = {
            group: self._pool.find([_part(digest, group) for digest in digests])
            for group, window in enumerate(self._windows)
            if window is None
        }
        count = num_shared = min(map(len, whole.values()), default=len(digests))
        while count:
            state = self._find_state(digests[count - 1])
            if len(state) < self._state_pages:
                count -= 1
                continue
            tables = [
                whole[group][:count] if group in whole else self._find_window(digests, count, group)
                for group in range(len(self._windows))
            ]
            shortest = min(map(len, tables))
            if shortest == count:
                return Prefix(count, num_shared if whole else count, tables, state)
            count = shortest
        return Prefix(0, num_shared if whole else 0, [[] for _ in self._windows], [])

    def can_admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        num_computed = prefix.num_pages * self._page_size
        num_new = sum(self._shortfalls(sequence, prefix.tables, num_computed))
        return self._pool.can_supply(prefix.pages, num_new + 2 * self._state_pages - len(prefix.state))

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        """It then holds the prefix, and `allocate` gives it the rest."""
        self._pool.hold(prefix.pages)
        sequence.pages, *sequence.other_pages = prefix.tables
        sequence.state, sequence.is_at_checkpoint = prefix.state, bool(prefix.state)
        sequence.num_published_pages = prefix.num_pages
        sequence.num_computed_tokens = prefix.num_pages * self._page_size
        sequence.next_lasting_checkpoint = sequence.num_computed_tokens
        sequence.num_shared_tokens = prefix.num_shared_pages * self._page_size
        if self._keeps_parts and sequence.job.output_ids and sequence.may_reuse_pages:
            self._adopt_part(sequence)

    def num_missing(self, sequence: Sequence) -> int:
        num_state_pages = 2 * self._state_pages - len(sequence.state) - len(sequence.next_state)
        return (
            sum(self._shortfalls(sequence, sequence.tables, sequence.num_computed_tokens)) + num_state_pages
        )

    def allocate(self, sequence: Sequence) -> list[int]:
        """Give it all that it is missing. Returns the new pages that must be zeroed."""
        fresh: list[int] = []
        tables = sequence.tables
        counts = self._shortfalls(sequence, tables, sequence.num_computed_tokens)
        for table, count in zip(tables, counts, strict=True):
            if count:
                pages = self._pool.allocate(count)
                table += pages
                fresh += pages
        if self._state_pages:
            sequence.state = sequence.state or self._pool.allocate(self._state_pages)
            sequence.next_state = sequence.next_state or self._pool.allocate(self._state_pages)
        return fresh

    def checkpoint_stop(self, sequence: Sequence, stop: int) -> int:
        """Move a chunk's end back to where a checkpoint is of use: where prompts part, or at a page's end."""
        if not self._state_pages:
            return stop
        start = sequence.num_computed_tokens
        if start < sequence.num_shared_tokens < stop:
            return sequence.num_shared_tokens
        boundary = min(stop, len(sequence) - 1) // self._page_size * self._page_size
        return boundary if boundary > start else stop

    def advance(self, sequence: Sequence, start: int, stop: int, *, publishes: bool) -> None:
        """After a step has computed these positions."""
        if self._state_pages:
            self._swap_states(sequence, start)
        if self._keeps_parts and not stop % _TOKENS_BETWEEN_KEEPS and sequence.is_decoding:
            self._keep_part(sequence, stop)
        num_full = sequence.num_computed_tokens // self._page_size
        if num_full == start // self._page_size:
            return
        if publishes:
            self._publish(sequence, num_full, has_checkpoint=stop == num_full * self._page_size)
        for table, window in zip(sequence.tables, self._windows, strict=True):
            if window is not None:
                self._slide(table, self._first_needed(window, sequence.num_computed_tokens))

    def release(self, sequence: Sequence) -> None:
        self._pool.release(_real_pages(sequence.tables) + sequence.state + sequence.next_state)
        sequence.pages, sequence.other_pages, sequence.state, sequence.next_state = [], [], [], []

    def forget(self, sequence: Sequence) -> None:
        """Take its pages out of the prefix cache, with those that it has given back already."""
        self._pool.forget(_real_pages(sequence.tables) + sequence.state)
        for digest in sequence.digests(sequence.num_published_pages, self._page_size):
            for group in range(len(self._windows)):
                self._pool.forget(self._pool.find([_part(digest, group)]))
            self._pool.forget(self._find_state(digest))

    def _shortfalls(self, sequence: Sequence, tables: list[list[int]], num_computed: int) -> list[int]:
        # Room to verify this step's drafts and to compute the next step's.
        length = min(len(sequence) + 2 * self._num_draft_tokens, sequence.job.max_length)
        counts = []
        for table, window in zip(tables, self._windows, strict=True):
            wanted = self._capacity.pages_for(length)
            if window is not None:
                reach = self._first_needed(window, num_computed) + self._capacity.window_pages(window)
                wanted = min(wanted, reach)
            counts.append(wanted - len(table))
        return counts

    def _first_needed(self, window: int, num_computed: int) -> int:
        """The first page that the unfinished page's tokens see. A replay may have to compute them again."""
        return max(0, num_computed // self._page_size - self._capacity.pages_for(window - 1))

    def _slide(self, table: list[int], first_needed: int) -> None:
        first_held = first_needed
        while first_held and table[first_held - 1] != NULL_PAGE:
            first_held -= 1
        self._pool.release(table[first_held:first_needed])
        table[first_held:first_needed] = [NULL_PAGE] * (first_needed - first_held)

    def _find_window(self, digests: list[bytes], count: int, group: int) -> list[int]:
        """The group's table for `count` pages. It ends early, at the first one needed that is missing."""
        window = self._windows[group]
        assert window is not None
        first = self._first_needed(window, count * self._page_size)
        return [NULL_PAGE] * first + self._pool.find(_part(digests[at], group) for at in range(first, count))

    def _find_state(self, digest: bytes) -> list[int]:
        return self._pool.find(self._state_digests(digest))

    def _state_digests(self, digest: bytes) -> Iterator[bytes]:
        return (_part(digest, len(self._windows) + index) for index in range(self._state_pages))

    def _publish(self, sequence: Sequence, num_full: int, *, has_checkpoint: bool) -> None:
        digests = sequence.digests(num_full, self._page_size)
        for group, table in enumerate(sequence.tables):
            for index in range(sequence.num_published_pages, num_full):
                self._pool.publish(table[index], _part(digests[index], group))
        sequence.num_published_pages = num_full
        if has_checkpoint and self._state_pages:
            for page, digest in zip(sequence.state, self._state_digests(digests[-1]), strict=True):
                self._pool.publish(page, digest)
            sequence.is_at_checkpoint = True

    def _keep_part(self, sequence: Sequence, stop: int) -> None:
        index, num_tokens = divmod(stop, self._page_size)
        if num_tokens:
            self._pool.keeper.keep(
                sequence.pages[index], sequence.digest_up_to(stop, self._page_size), num_tokens
            )

    def _adopt_part(self, sequence: Sequence) -> None:
        """Give a replay the page that it was filling when its engine died."""
        start, size = sequence.num_computed_tokens, self._page_size
        stops = range(start + _TOKENS_BETWEEN_KEEPS, min(start + size, len(sequence)), _TOKENS_BETWEEN_KEEPS)
        for stop in reversed(stops):
            if (page := self._pool.take_part(sequence.digest_up_to(stop, size))) is not None:
                sequence.pages.append(page)
                sequence.num_computed_tokens = stop
                return

    def _swap_states(self, sequence: Sequence, start: int) -> None:
        sequence.state, sequence.next_state = sequence.next_state, sequence.state
        if not sequence.is_at_checkpoint:
            return
        self._pool.release(sequence.next_state)
        sequence.next_state, sequence.is_at_checkpoint = [], False
        if self._should_last(sequence, start):
            sequence.next_lasting_checkpoint = start + self._state_pages * self._page_size
            return
        latest = sequence.digests(start // self._page_size, self._page_size)[-1]
        if sequence.passing_checkpoint and sequence.passing_checkpoint != latest:
            self._pool.forget(self._find_state(sequence.passing_checkpoint))
        sequence.passing_checkpoint = latest

    def _should_last(self, sequence: Sequence, checkpoint: int) -> bool:
        """A checkpoint can be as large as thousands of tokens' keys, so most give way to the next one.

        Those last that are at a prompt's end, where prompts part, or so far apart that the keys weigh more.
        """
        to_end = len(sequence.job.prompt_ids) - checkpoint
        is_due = checkpoint >= sequence.next_lasting_checkpoint
        return to_end >= 0 and (
            to_end <= self._page_size or checkpoint == sequence.num_shared_tokens or is_due
        )


def _part(digest: bytes, number: int) -> bytes:
    """The digest of one of a prefix's pages: first each group's, and then those of its checkpoint."""
    return (int.from_bytes(digest) ^ number).to_bytes(len(digest)) if number else digest


def _real_pages(tables: list[list[int]]) -> list[int]:
    """In the order of their positions, which is the order in which a pool keeps a prefix longest."""
    return [
        page for pages in zip_longest(*tables, fillvalue=NULL_PAGE) for page in pages if page != NULL_PAGE
    ]
