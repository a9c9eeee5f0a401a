"""A hybrid's short convolution and gated delta rule, which read and write states in the pool's pages.

Both go token by token, with one formula for prompts and decodes. So neither a chunk's ends nor its
batch-mates change a bit of the result.
"""

import numpy as np
from numpy import float32

from .compiler import Floats, Integers, for_each_in_turn, inlined, inlined_exactly, kernel, on_stack
from .row_kernels import exp

# The pool as float32; each sequence's first row, its rows and whether it has a state yet; the pages to read
# and those to write; and where in a state this layer's numbers begin.
States = tuple[Floats, Integers, Integers, Integers, int]

_STATES = "Tuple((f4[:, ::1], i8[:, ::1], i8[:, ::1], i8[:, ::1], i8))"
_ROWS, _HEADS = "f4[:, ::1]", "f4[:, :, ::1]"
_CHANNELS = 512  # that a thread convolves at a time


@inlined_exactly
def _move(states: States, sequence: int, offset: int, numbers: Floats, is_write: bool) -> None:
    """Read `numbers` from the sequence's state, or write them to its next one."""
    storage, segments, pages, next_pages, start = states
    done, width = 0, storage.shape[1]
    while done < len(numbers):
        page, first = divmod(start + offset + done, width)
        count = min(len(numbers) - done, width - first)
        own = numbers[done : done + count]
        stored = storage[(next_pages if is_write else pages)[sequence, page], first : first + count]
        source, target = (own, stored) if is_write else (stored, own)
        if is_write or segments[sequence, 2]:
            for i in range(count):
                target[i] = source[i]
        else:
            for i in range(count):
                target[i] = 0
        done += count


@inlined_exactly
def _convolve_channels(item: int, states: States, rows: Floats, taps: Floats, output: Floats) -> None:
    depth, width = len(taps) - 1, rows.shape[1]
    sequence, block = divmod(item, -(-width // _CHANNELS))
    first_row, num_rows = states[1][sequence, 0], states[1][sequence, 1]
    low, high = block * _CHANNELS, min(width, (block + 1) * _CHANNELS)
    earlier = on_stack(np.float32, depth, high - low)
    for tap in range(depth):
        _move(states, sequence, tap * width + low, earlier[tap], False)
    for row in range(num_rows):
        total = output[first_row + row, low:high]
        for tap in range(depth + 1):
            at, weights = row + tap - depth, taps[tap, low:high]
            inputs = rows[first_row + at, low:high] if at >= 0 else earlier[at + depth]
            for i in range(len(total)):
                total[i] += weights[i] * inputs[i]
    for tap in range(depth):
        at = num_rows + tap - depth
        inputs = rows[first_row + at, low:high] if at >= 0 else earlier[at + depth]
        _move(states, sequence, tap * width + low, inputs, True)


@kernel(f"{_STATES}, {_ROWS}, {_ROWS}, {_ROWS}")
def convolve(states: States, rows: Floats, taps: Floats, output: Floats) -> None:
    """Adds to `output`. `taps` is [kernel_size, channels], and the state is the latest rows."""
    count = len(states[1]) * -(-rows.shape[1] // _CHANNELS)
    for_each_in_turn(_convolve_channels, count, (states, rows, taps, output))


@inlined
def _inverse_length(vector: Floats) -> float32:
    squares = float32(1e-6)
    for i in range(len(vector)):
        squares += vector[i] * vector[i]
    return float32(float32(1) / np.sqrt(squares))


@inlined_exactly
def _scan_head(
    item: int,
    states: States,
    queries: Floats,
    keys: Floats,
    values: Floats,
    log_decays: Floats,
    rates: Floats,
    output: Floats,
) -> None:
    num_heads, key_dim, width = values.shape[1], keys.shape[2], values.shape[2]
    sequence, head = divmod(item, num_heads)
    first_row, num_rows = states[1][sequence, 0], states[1][sequence, 1]
    key_head, size = head // (num_heads // keys.shape[1]), key_dim * width
    memory, change = on_stack(np.float32, 1, size)[0], on_stack(np.float32, 1, width)[0]
    _move(states, sequence, head * size, memory, False)
    for row in range(first_row, first_row + num_rows):
        query, key, value, read = (
            queries[row, key_head],
            keys[row, key_head],
            values[row, head],
            output[row, head],
        )
        query_scale, key_scale = _inverse_length(query) / np.sqrt(float32(key_dim)), _inverse_length(key)
        decay, rate = exp(log_decays[row, head]), rates[row, head]
        for j in range(width):
            change[j] = read[j] = 0
        for i in range(key_dim):
            own, weight = memory[i * width : (i + 1) * width], key[i] * key_scale
            for j in range(width):
                change[j] += own[j] * weight
        # What the memory holds for this key moves towards the value.
        for j in range(width):
            change[j] = (value[j] - decay * change[j]) * rate
        for i in range(key_dim):
            own, weight, asked = (
                memory[i * width : (i + 1) * width],
                key[i] * key_scale,
                query[i] * query_scale,
            )
            for j in range(width):
                number = own[j] * decay + weight * change[j]
                own[j] = number
                read[j] += number * asked
    _move(states, sequence, head * size, memory, True)


@kernel(f"{_STATES}, {_HEADS}, {_HEADS}, {_HEADS}, {_ROWS}, {_ROWS}, {_HEADS}")
def delta_rule(
    states: States,
    queries: Floats,
    keys: Floats,
    values: Floats,
    log_decays: Floats,
    rates: Floats,
    output: Floats,
) -> None:
    """Queries and keys are scaled to unit length. The state is [heads, key_dim, value_dim]."""
    count = len(states[1]) * values.shape[1]
    for_each_in_turn(_scan_head, count, (states, queries, keys, values, log_decays, rates, output))
