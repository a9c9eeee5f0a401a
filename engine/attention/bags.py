"""Decode attention on CPU that reads the pages where they lie, with no kernel of our own.

`embedding_bag` sums weighted rows of a table. With each page's keys stored transposed, a query's scores
against a page are such a sum, of head_dim rows; and its output is another, of value rows. So the whole
batch takes two calls and copies no cache. Longer chunks are arithmetic-bound, and use the plain path.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import Read
from .base import CacheShape, PagedCache, Plan

_MAX_BAG_ROWS = 8  # enough for a step that verifies drafts


class Bags(NamedTuple):
    """An item is one page as one head of one query sees it. Items are padded to a grid for the softmax."""

    query_of_item: Tensor
    key_rows: Tensor
    key_offsets: Tensor
    mask: Tensor  # [queries, 1, slots]
    cell_of_item: Tensor | None  # None if the grid has no padding
    value_rows: Tensor
    value_offsets: Tensor


@dataclass
class BagPlan(Plan):
    rows: Tensor
    queries: list[tuple[list[int], int]]  # the pages and the position of each of those rows
    bags: dict[int | None, Bags] = field(default_factory=dict)  # by window


class BagCache(PagedCache):
    name = "sdpa with in-place decode"

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(shape, dtype, device)
        _, num_pages, page_size, _, num_kv_heads, head_dim = shape
        self._key_tables = [keys.view(-1, page_size) for keys in self.keys]
        self._value_tables = [values.view(-1, head_dim) for values in self.values]
        self._transposed = [keys.view(num_pages, num_kv_heads, head_dim, page_size) for keys in self.keys]
        self.keys = [keys.permute(0, 3, 1, 2) for keys in self._transposed]

    def plan(self, reads: list[Read]) -> Plan:
        rows: list[int] = []
        queries: list[tuple[list[int], int]] = []
        row = 0
        for read in reads:
            count = read.stop - read.start
            if count <= _MAX_BAG_ROWS:
                rows += range(row, row + count)
                queries += [(read.pages, position) for position in range(read.start, read.stop)]
            row += count
        return BagPlan(self._gathers(reads, min_rows=_MAX_BAG_ROWS + 1), torch.tensor(rows), queries)

    def attend(self, layer: int, plan: Plan, queries: Tensor, window: int | None) -> Tensor:
        assert isinstance(plan, BagPlan)
        if not plan.queries:
            return super().attend(layer, plan, queries, window)
        if window not in plan.bags:
            plan.bags[window] = self._pack(plan.queries, window)
        if not plan.gathers:
            return self._attend_bags(layer, plan.bags[window], queries)
        attended = self._attend_bags(layer, plan.bags[window], queries[plan.rows])
        return super().attend(layer, plan, queries, window).index_copy_(0, plan.rows, attended)

    def _gather(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._transposed[layer].index_select(0, pages).permute(0, 3, 1, 2).contiguous()
        return keys.flatten(0, 1), self.values[layer].index_select(0, pages).flatten(0, 1)

    def _attend_bags(self, layer: int, bags: Bags, queries: Tensor) -> Tensor:
        count, num_heads, head_dim = queries.shape
        weights = queries.reshape(-1, head_dim).index_select(0, bags.query_of_item)
        scores = _weighted_sums(self._key_tables[layer], bags.key_rows, bags.key_offsets, weights)
        shares = torch.add(bags.mask, scores.view(count, num_heads, -1), alpha=head_dim**-0.5).softmax(-1)
        if bags.cell_of_item is not None:
            shares = shares.view(-1, self.shape.page_size).index_select(0, bags.cell_of_item)
        output = _weighted_sums(self._value_tables[layer], bags.value_rows, bags.value_offsets, shares)
        return output.view(count, num_heads, head_dim)

    def _pack(self, queries: list[tuple[list[int], int]], window: int | None) -> Bags:
        _, _, page_size, num_heads, num_kv_heads, head_dim = self.shape
        last = np.array([position for _, position in queries])
        first = np.maximum(last - window + 1, 0) if window else np.zeros_like(last)
        first_page = first // page_size
        num_pages = last // page_size + 1 - first_page
        width = int(num_pages.max())

        table = np.full((len(queries), 1, width), -1)
        for row, (pages, _) in enumerate(queries):
            table[row, 0, : num_pages[row]] = pages[first_page[row] : first_page[row] + num_pages[row]]
        grid = table.repeat(num_heads, axis=1).ravel()
        cells = np.flatnonzero(grid >= 0)
        page, query = grid[cells], cells // width
        kv_head = query % num_heads // (num_heads // num_kv_heads)

        slots = first_page[:, None] * page_size + np.arange(width * page_size)
        is_visible = (first[:, None] <= slots) & (slots <= last[:, None])
        first_key_row = (page * num_kv_heads + kv_head) * head_dim
        first_value_row = page * page_size * num_kv_heads + kv_head
        return Bags(
            query_of_item=torch.from_numpy(query),
            key_rows=_indices(first_key_row[:, None] + np.arange(head_dim)),
            key_offsets=_offsets((grid >= 0) * head_dim),
            mask=torch.from_numpy(np.where(is_visible, 0, -np.inf).astype(np.float32))[:, None],
            cell_of_item=None if len(cells) == len(grid) else torch.from_numpy(cells),
            value_rows=_indices(first_value_row[:, None] + np.arange(page_size) * num_kv_heads),
            value_offsets=_offsets(num_pages.repeat(num_heads) * page_size),
        )


def _weighted_sums(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, offsets, False, 0, False, weights.view(-1), True)[0]


def _indices(rows: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(rows.ravel())


def _offsets(bag_sizes: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(np.concatenate([[0], bag_sizes.cumsum()]))
