"""The operations that treat each row alone, fused into one Triton launch each.

They compute in float32. No tile's shape depends on the number of rows, so neither does any row's result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kv_pool import KVPool, Slots
from ..pointwise import HeadNorms, Pointwise

_TILE_ELEMENTS = 2048


class TritonPointwise(Pointwise):
    def norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return _launch_norm(rows.contiguous(), None, weight, epsilon)

    def add_norm(self, rows: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        assert rows.is_contiguous()
        return _launch_norm(rows, update.contiguous(), weight, epsilon)

    def gate(self, gate_up: Tensor) -> Tensor:
        num_rows, width = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(num_rows, width)
        columns = min(triton.next_power_of_2(width), _TILE_ELEMENTS)
        rows = _TILE_ELEMENTS // columns
        _gate[triton.cdiv(num_rows, rows), triton.cdiv(width, columns)](
            output, gate_up.contiguous(), num_rows, WIDTH=width, ROWS=rows, COLUMNS=columns
        )
        return output

    def rope_and_store(
        self,
        heads: Tensor,
        rotation: Tensor,
        pool: KVPool,
        layer: int,
        slots: Slots,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        assert not pool.is_head_major
        spec = pool.specs[layer]
        queries = heads.new_empty(len(heads), spec.num_heads, spec.head_dim)
        padded_dim = triton.next_power_of_2(spec.head_dim)
        tile_heads = max(1, _TILE_ELEMENTS // 2 // padded_dim)
        _rope_and_store[(triton.cdiv(heads.shape[0] * heads.shape[1], tile_heads),)](
            queries,
            pool.keys[layer],
            pool.values[layer],
            heads.contiguous(),
            torch.view_as_real(rotation).contiguous(),
            *slots,
            *(norms or (None, None, 0.0)),
            len(heads),
            NUM_HEADS=spec.num_heads,
            NUM_KV_HEADS=spec.num_kv_heads,
            HEAD_DIM=spec.head_dim,
            PADDED_DIM=padded_dim,
            PAGE_STRIDE=pool.keys[layer].stride(0),
            TILE_HEADS=tile_heads,
            enable_fp_fusion=False,  # so that every place in a tile rounds alike
        )
        return queries


def _launch_norm(rows: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    output = torch.empty_like(rows)
    width = len(weight)
    num_rows, columns = rows.numel() // width, triton.next_power_of_2(width)
    tile_rows = max(1, _TILE_ELEMENTS // columns)
    _norm[(triton.cdiv(num_rows, tile_rows),)](
        output,
        rows,
        update,
        weight,
        float(epsilon),
        num_rows,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=4 if columns <= _TILE_ELEMENTS else 8,
        enable_fp_fusion=False,  # so that the versions with and without an update round alike
    )
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    output: tl.tensor,
    hidden: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,
    epsilon: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    given = tl.load(hidden + offsets, mask=mask, other=0.0)
    if update is not None:
        added = tl.load(update + offsets, mask=mask, other=0.0)
        given = (given.to(tl.float32) + added.to(tl.float32)).to(hidden.dtype.element_ty)
        tl.store(hidden + offsets, given, mask=mask)
    weights = tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    normed = _rms_norm(given.to(tl.float32), weights, epsilon, WIDTH)
    tl.store(output + offsets, normed.to(output.dtype.element_ty), mask=mask)


@triton.jit
def _rms_norm(rows: tl.tensor, weights: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) / WIDTH + epsilon)[:, None] * weights.to(tl.float32)


@triton.jit(do_not_specialize=["num_rows"])
def _gate(
    output: tl.tensor,
    gate_up: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    gates = gate_up + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=mask, other=0.0).to(tl.float32)
    gated = gate / (1.0 + tl.exp(-gate)) * up
    tl.store(output + rows * WIDTH + columns, gated.to(output.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["pages", "page_offsets", "num_rows"])
def _rope_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    fused: tl.tensor,  # [rows, queries + keys + values, HEAD_DIM]
    rotation: tl.tensor,  # [rows, HEAD_DIM / 2, cosine and sine]
    pages: tl.tensor,
    page_offsets: tl.tensor,
    query_weight: tl.tensor,  # or None, as is the next
    key_weight: tl.tensor,
    epsilon: tl.tensor,
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """A program takes the next few heads of `fused`, whichever rows and kinds they are."""
    indices = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    rows = (indices // (NUM_HEADS + 2 * NUM_KV_HEADS)).to(tl.int64)
    heads = indices % (NUM_HEADS + 2 * NUM_KV_HEADS)
    channels = tl.arange(0, PADDED_DIM)[None, :]
    mask = (rows < num_rows) & (channels < HEAD_DIM)
    is_query = heads < NUM_HEADS
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    is_key = (heads >= NUM_HEADS) & (heads < NUM_HEADS + NUM_KV_HEADS)

    given = tl.load(fused + indices.to(tl.int64) * HEAD_DIM + channels, mask=mask, other=0.0)
    normed = given.to(tl.float32)
    if query_weight is not None:
        query_weights = tl.load(query_weight + channels, mask=channels < HEAD_DIM, other=0.0)
        key_weights = tl.load(key_weight + channels, mask=channels < HEAD_DIM, other=0.0)
        normed = _rms_norm(normed, tl.where(is_query, query_weights, key_weights), epsilon, HEAD_DIM)
    angles = tl.load(rotation + rows * HEAD_DIM + channels, mask=mask, other=0.0)
    cos, sin = tl.split(tl.reshape(angles, [TILE_HEADS, PADDED_DIM // 2, 2]))
    real, imaginary = tl.split(tl.reshape(normed, [TILE_HEADS, PADDED_DIM // 2, 2]))
    pairs = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    rotated = tl.reshape(pairs, [TILE_HEADS, PADDED_DIM]).to(queries.dtype.element_ty)

    page = tl.load(pages + rows, mask=rows < num_rows, other=0)
    slots = tl.load(page_offsets + rows, mask=rows < num_rows, other=0)
    in_page = (slots * NUM_KV_HEADS + (heads - NUM_HEADS)) * HEAD_DIM + channels
    in_pool = page.to(tl.int64) * PAGE_STRIDE + in_page
    tl.store(queries + (rows * NUM_HEADS + heads) * HEAD_DIM + channels, rotated, mask=mask & is_query)
    tl.store(keys + in_pool, rotated, mask=mask & is_key)
    tl.store(values + (in_pool - NUM_KV_HEADS * HEAD_DIM), given, mask=mask & is_value)
