"""A back end's start-up check: its kernels against plain torch in float32 on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.forward_batch import Segment
from .attention import AttentionBackend
from .kv_pool import CacheSpec, KVPool
from .linear import LinearKernel
from .pointwise import HeadNorms, Pointwise

_WINDOW = 5
_MIN_PAGES = 8
_CPU = torch.device("cpu")


class KernelError(Exception):
    """A kernel ran, but its answer is wrong."""


def check_backend(
    backend: type[AttentionBackend],
    spec: CacheSpec,
    page_size: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    is_brief: bool = False,
) -> None:
    """Try such a layer on short, long and mixed batches, with and without a window.

    A brief check leaves out the longest contexts, whose reference takes the CPU about a second.
    Raises KernelError, or whatever the kernel raises.
    """
    length = 0 if is_brief else backend.long_context
    # A long window also crosses the places where a kernel divides the keys.
    windows = [None, _WINDOW, length // 3] if length else [None, _WINDOW]
    specs = [spec._replace(window=window) for window in windows]
    noise = partial(_noise, torch.Generator().manual_seed(0), dtype)
    num_pages = _num_pages(length, page_size)
    tried = backend.with_new_pool(specs, num_pages, page_size, dtype, device)
    plain = AttentionBackend.with_new_pool(specs, num_pages, page_size, torch.float32, _CPU)
    keys, values = _keys_and_values(noise, spec, num_pages * page_size)
    for pool in (tried.pool, plain.pool):
        _fill(pool, keys, values)

    images = [_with_images(page_size, num_pages)] if spec.has_bidirectional_images else []
    for segments in _batches(page_size, num_pages) + images:
        queries = noise(sum(each.stop - each.start for each in segments), spec.num_heads, spec.head_dim)
        # As in a step, all layers share the metadata.
        steps = [(each, each.metadata(segments), queries.to(each.pool.storage)) for each in (tried, plain)]
        for layer in range(len(specs)):
            _compare("attention", *(each.attend(layer, metadata, own) for each, metadata, own in steps))

    if spec.value_width != spec.head_dim:
        return  # only the fused decoder uses the other kernels, and its heads are all of one width
    heads = noise(19, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)
    got, wanted = (_run_pointwise(each.pointwise, each.pool, heads) for each in (tried, plain))
    for name in wanted:
        _compare(name, got[name], wanted[name])


def check_invariance(
    backend: type[AttentionBackend],
    linear: LinearKernel,
    spec: CacheSpec,
    page_size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """A row must have the same bits alone, as in a decode, and among others, as in a prompt."""
    noise = partial(_noise, torch.Generator().manual_seed(0), dtype)
    pages = list(range(_num_pages(backend.long_context, page_size)))
    length, num_rows, width = len(pages) * page_size, 70, spec.num_heads * spec.value_width
    tried = backend.with_new_pool([spec], len(pages), page_size, dtype, device)
    _fill(tried.pool, *_keys_and_values(noise, spec, length))
    queries, weight = noise(num_rows, spec.num_heads, spec.head_dim).to(device), noise(200, width)
    multiply = linear.prepare(weight.to(device), None)

    def compute(start: int, stop: int) -> tuple[Tensor, Tensor]:
        metadata = tried.metadata([Segment(pages, length - num_rows + start, length - num_rows + stop)])
        attended = tried.attend(0, metadata, queries[start:stop]).flatten(1)
        return attended, multiply(attended)

    attended, product = compute(0, num_rows)
    _compare("a matrix product", product, F.linear(attended.float().cpu(), weight.float()))
    for row in (1, num_rows - 1):
        alone = compute(row, row + 1)
        _compare_bits(alone[0][0], attended[row])
        if linear.is_batch_invariant:
            _compare_bits(alone[1][0], product[row])


def check_linear(linear: LinearKernel, dtype: torch.dtype) -> None:
    """A CPU's product must be right, and give a row the same bits alone and among others."""
    noise = partial(_noise, torch.Generator().manual_seed(0), dtype)
    rows, weight, bias = noise(21, 2101).float(), noise(230, 2101), noise(230)
    multiply = linear.prepare(weight, bias)
    product = multiply(rows)
    _compare("a matrix product", product, F.linear(rows, weight.float(), bias.float()))
    for count in range(1, 9):
        _compare_bits(multiply(rows[count : 2 * count]), product[count : 2 * count])


def _compare_bits(got: Tensor, wanted: Tensor) -> None:
    if not torch.equal(got, wanted):
        raise KernelError("a row's result depends on its batch")


def _noise(generator: torch.Generator, dtype: torch.dtype, *sizes: int) -> Tensor:
    return torch.randn(*sizes, generator=generator).to(dtype)


def _keys_and_values(noise: Callable[..., Tensor], spec: CacheSpec, length: int) -> tuple[Tensor, Tensor]:
    return noise(length, spec.num_kv_heads, spec.head_dim), noise(length, spec.num_kv_heads, spec.value_width)


def _num_pages(length: int, page_size: int) -> int:
    return max(_MIN_PAGES, length // page_size)


def _fill(pool: KVPool, keys: Tensor, values: Tensor) -> None:
    slots = pool.locate([Segment(list(range(pool.num_pages)), 0, len(keys))]).unbind()
    keys, values = keys.to(pool.storage), values.to(pool.storage)
    for layer in range(len(pool.specs)):
        pool.write(layer, slots, keys, values)


def _batches(size: int, num_pages: int) -> list[list[Segment]]:
    """Kernels take other paths when every sequence has one row, and when a few sequences have many keys."""
    pages = torch.randperm(num_pages, generator=torch.Generator().manual_seed(0)).tolist()
    length = num_pages * size
    short_decodes = [Segment([3, 1], size + 2, size + 3), Segment([2], 0, 1)]
    long_decode = Segment(pages[::-1], length - 1, length)
    return [
        short_decodes,
        [Segment([2, 0], size - 6, size + 6), *short_decodes, Segment([1], 0, 9)],
        [long_decode, Segment(pages, length // 2, length // 2 + 1)],
        [long_decode, Segment(pages, length - 9, length - 5)],  # a token with its drafts
        [Segment(pages, length // 2 - 40, length // 2 + 30), long_decode],  # a chunk of a prompt
    ]


def _with_images(size: int, num_pages: int) -> list[Segment]:
    """A prompt that opens with an image, and a chunk with an image between two stretches of text."""
    pages, middle = list(range(num_pages))[::-1], num_pages // 2 * size
    return [
        Segment([2], 0, 9, is_causal=False),
        Segment(pages, middle - 43, middle - 40),
        Segment(pages, middle - 40, middle + 30, is_causal=False),
        Segment(pages, middle + 30, middle + 31),
    ]


def _run_pointwise(pointwise: Pointwise, pool: KVPool, heads: Tensor) -> dict[str, Tensor]:
    """Each operation's results, by its name."""
    heads = heads.to(pool.storage, copy=True)
    rows = heads.flatten(1).clone()
    results = {
        "the gate": pointwise.gate(rows),
        "the norm": pointwise.add_norm(rows, rows.flip(0), rows[0].clone(), 1e-5),
        "the residual": rows,
    }
    rotation = torch.polar(torch.ones(1), heads[:, :1, ::2].float().cpu()).to(pool.device)
    slots = pool.locate([Segment([4, 2, 7], pool.page_size - 3, pool.page_size - 3 + len(heads))]).unbind()
    for layer, norms in enumerate([None, HeadNorms(heads[0, 0].clone(), heads[0, 1].clone(), 1e-5)]):
        queries = pointwise.rope_and_store(heads.clone(), rotation, pool, layer, slots, norms)
        stored = pool.keys[layer][slots], pool.values[layer][slots]
        results["RoPE after a norm" if norms else "RoPE"] = torch.cat([queries, *stored], dim=1)
    return results


def _compare(name: str, got: Tensor, wanted: Tensor) -> None:
    if not (error := relative_error(got.flatten(1), wanted.flatten(1))) <= 0.03:
        raise KernelError(f"{name} differs from plain torch's by {error:.0%}")


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """The largest relative error of any row."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    error: float = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
    return error
