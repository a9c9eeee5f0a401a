"""Paged attention in Triton: one launch serves all the prompts and decodes of a step.

A program takes one KV head and one block: some consecutive rows of a sequence, with all the query heads that
share that KV head. It reads the keys a tile at a time and keeps a running softmax.

A row's bits depend only on its query and its keys. The keys are cut into chunks at fixed positions, and chunk
`c` belongs to split `c % NUM_SPLITS`. Each split's softmax starts afresh, and the splits are merged in order.
That is the same arithmetic whether one program computes all the splits, as for a prompt, or each split has a
program, as for a long decode. A tile in which a row sees no key leaves that row's state exactly as it was.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, since exp2 is one instruction
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


# Triton would otherwise compile again when an integer is 1 or a multiple of 16, or a pointer less aligned.
@triton.jit(do_not_specialize=["blocks", "page_table", "arrivals", "sinks", "num_split_blocks", "window"])
def paged_attention(
    output: tl.tensor,  # [rows, heads, VALUE_DIM]
    queries: tl.tensor,  # [rows, heads, HEAD_DIM]
    keys: tl.tensor,  # [pages, PAGE_SIZE, NUM_KV_HEADS, HEAD_DIM]
    values: tl.tensor,  # [pages, PAGE_SIZE, NUM_KV_HEADS, VALUE_DIM]
    blocks: tl.tensor,  # the fields of each `Block`
    page_table: tl.tensor,
    arrivals: tl.tensor,  # [num_split_blocks, NUM_KV_HEADS], zero before and after a launch
    partials: tl.tensor,  # [num_split_blocks, NUM_KV_HEADS, NUM_SPLITS, GROUP_SIZE, PADDED_DIM + 2]
    sinks: tl.tensor,  # [heads]
    num_split_blocks: tl.tensor,  # so many leading blocks, of one row each, have a program for each split
    window: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,  # of a value
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,  # from a page's keys to the next page's
    LANES: tl.constexpr,  # a lane is one query head of one row
    TILE: tl.constexpr,  # keys, all in one page
    CHUNK_TILES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    task = tl.program_id(0) // NUM_KV_HEADS
    is_split = task < num_split_blocks * NUM_SPLITS
    block = tl.where(is_split, task // NUM_SPLITS, task - num_split_blocks * (NUM_SPLITS - 1))
    first_split = tl.where(is_split, task % NUM_SPLITS, 0)

    first_row = tl.load(blocks + 7 * block)
    num_rows = tl.load(blocks + 7 * block + 1)
    pages = page_table + tl.load(blocks + 7 * block + 2)
    first_key = tl.load(blocks + 7 * block + 3)
    last_key = tl.load(blocks + 7 * block + 4)
    is_causal = tl.load(blocks + 7 * block + 5)
    position = tl.load(blocks + 7 * block + 6)
    key_start = tl.maximum(first_key, position - window + 1)
    key_stop = last_key + (num_rows - 1) * is_causal + 1
    num_splits = tl.minimum((key_stop - 1) // (CHUNK_TILES * TILE) + 1, NUM_SPLITS)
    if first_split >= num_splits:
        return

    lanes = tl.arange(0, LANES)
    key_channels, channels = tl.arange(0, PADDED_HEAD_DIM), tl.arange(0, PADDED_DIM)
    is_key_channel, is_channel = (key_channels < HEAD_DIM)[None, :], (channels < VALUE_DIM)[None, :]
    rows = lanes // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    is_live = rows < num_rows
    mask = is_live[:, None] & is_channel
    first_head = first_row.to(tl.int64) * (NUM_KV_HEADS * GROUP_SIZE)
    lane_heads = (rows * (NUM_KV_HEADS * GROUP_SIZE) + heads)[:, None]
    query_offsets = lane_heads * HEAD_DIM + key_channels[None, :]
    query = tl.load(
        queries + first_head * HEAD_DIM + query_offsets, mask=is_live[:, None] & is_key_channel, other=0.0
    )
    last_keys = last_key + rows * is_causal
    first_keys = tl.maximum(first_key, position + rows - window + 1)

    peak, mass, total = _empty_state(LANES, PADDED_DIM)
    for split in range(first_split, tl.where(is_split, first_split + 1, num_splits)):
        own_peak, own_mass, own_total = _empty_state(LANES, PADDED_DIM)
        start = _count_tiles(key_start // TILE, split, CHUNK_TILES, NUM_SPLITS)
        stop = _count_tiles((key_stop - 1) // TILE + 1, split, CHUNK_TILES, NUM_SPLITS)
        for index in range(start, stop):
            tile_start = (
                (index // CHUNK_TILES * NUM_SPLITS + split) * CHUNK_TILES + index % CHUNK_TILES
            ) * TILE
            page = tl.load(pages + tile_start // PAGE_SIZE).to(tl.int64)
            tile_head = tile_start % PAGE_SIZE * NUM_KV_HEADS + kv_head
            tile_keys = keys + (page * PAGE_STRIDE + tile_head * HEAD_DIM)
            tile_values = values + (page * PAGE_STRIDE + tile_head * VALUE_DIM)
            key_offsets = tl.arange(0, TILE)[:, None] * (NUM_KV_HEADS * HEAD_DIM) + key_channels[None, :]
            value_offsets = tl.arange(0, TILE)[:, None] * (NUM_KV_HEADS * VALUE_DIM) + channels[None, :]
            positions = tile_start + tl.arange(0, TILE)
            # The other slots may hold NaN, which a weight of zero would not cancel.
            is_read = (positions >= key_start) & (positions < key_stop)
            key = tl.load(tile_keys + key_offsets, mask=is_read[:, None] & is_key_channel, other=0.0)
            value = tl.load(tile_values + value_offsets, mask=is_read[:, None] & is_channel, other=0.0)

            scores = tl.dot(query, tl.trans(key))
            if SOFT_CAP > 0:
                tanh = 1.0 - 2.0 / (tl.exp(scores * (scale * (2.0 / SOFT_CAP))) + 1.0)
                scores = tanh * (SOFT_CAP * _LOG2_E)
            else:
                scores = scores * (scale * _LOG2_E)
            is_seen = (positions[None, :] >= first_keys[:, None]) & (positions[None, :] <= last_keys[:, None])
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(own_peak, tl.max(scores, 1))
            decay = tl.exp2(own_peak - new_peak)
            weights = tl.exp2(scores - new_peak[:, None])
            own_mass = own_mass * decay + tl.sum(weights, 1)
            own_total = tl.dot(weights.to(value.dtype), value, own_total * decay[:, None])
            own_peak = new_peak
        peak, mass, total = _merge(peak, mass, total, own_peak, own_mass, own_total)

    if is_split & (num_splits > 1):
        # Each program stores its split, and the last to arrive merges them. None waits for another.
        counter = block * NUM_KV_HEADS + kv_head
        states = partials + (counter * (NUM_SPLITS * GROUP_SIZE) + lanes) * (PADDED_DIM + 2)
        state = states + first_split * (GROUP_SIZE * (PADDED_DIM + 2))
        tl.store(state, peak, mask=is_live)
        tl.store(state + 1, mass, mask=is_live)
        tl.store(state[:, None] + 2 + channels[None, :], total, mask=is_live[:, None])
        tl.debug_barrier()  # one thread does the atomic, after all have stored
        is_last = tl.atomic_add(arrivals + counter, 1, sem="acq_rel", scope="gpu") == num_splits - 1
        tl.debug_barrier()
        if is_last:
            tl.store(arrivals + counter, 0)
            peak, mass, total = _merge_stored(states, num_splits, is_live, GROUP_SIZE, LANES, PADDED_DIM)
        mask = mask & is_last

    sink = tl.maximum(tl.load(sinks + heads) * _LOG2_E, _NO_SCORE)
    new_peak = tl.maximum(peak, sink)
    decay = tl.exp2(peak - new_peak)
    factor = decay / (mass * decay + tl.exp2(sink - new_peak))
    outputs = output + first_head * VALUE_DIM + (lane_heads * VALUE_DIM + channels[None, :])
    tl.store(outputs, (total * factor[:, None]).to(output.dtype.element_ty), mask=mask)


@triton.jit
def _count_tiles(
    stop: tl.tensor, split: tl.tensor, CHUNK_TILES: tl.constexpr, NUM_SPLITS: tl.constexpr
) -> tl.tensor:
    """How many of a sequence's first `stop` tiles belong to the split."""
    rest = stop % (NUM_SPLITS * CHUNK_TILES) - split * CHUNK_TILES
    return stop // (NUM_SPLITS * CHUNK_TILES) * CHUNK_TILES + tl.minimum(tl.maximum(rest, 0), CHUNK_TILES)


@triton.jit
def _empty_state(LANES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tuple:
    """A running softmax: each lane's highest score, and its sums of weights and of weighted values."""
    peak = tl.full([LANES], _NO_SCORE, tl.float32)
    return peak, tl.full([LANES], 0.0, tl.float32), tl.full([LANES, PADDED_DIM], 0.0, tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    other_peak: tl.tensor,
    other_mass: tl.tensor,
    other_total: tl.tensor,
) -> tl.tuple:
    """Merging with an empty state gives the other one exactly."""
    new_peak = tl.maximum(peak, other_peak)
    decay = tl.exp2(peak - new_peak)
    other_decay = tl.exp2(other_peak - new_peak)
    new_total = total * decay[:, None] + other_total * other_decay[:, None]
    return new_peak, mass * decay + other_mass * other_decay, new_total


@triton.jit
def _merge_stored(
    states: tl.tensor,
    num_splits: tl.tensor,
    is_live: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tuple:
    """Other multiprocessors wrote these states, so the loads are volatile: they bypass this one's cache."""
    channels = tl.arange(0, PADDED_DIM)
    peak, mass, total = _empty_state(LANES, PADDED_DIM)
    for split in range(num_splits):
        state = states + split * (GROUP_SIZE * (PADDED_DIM + 2))
        own_peak = tl.load(state, mask=is_live, other=0.0, volatile=True)
        own_mass = tl.load(state + 1, mask=is_live, other=1.0, volatile=True)
        own_total = tl.load(
            state[:, None] + 2 + channels[None, :], mask=is_live[:, None], other=0.0, volatile=True
        )
        peak, mass, total = _merge(peak, mass, total, own_peak, own_mass, own_total)
    return peak, mass, total
