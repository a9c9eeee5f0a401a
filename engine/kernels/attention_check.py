"""A back end's start-up check: short, long and mixed batches, against float32 attention on the CPU."""

import torch
from torch import Tensor

from ..device.forward_batch import Segment
from .attention import CacheShape, PagedCache

_WINDOW = 5
_NUM_PAGES = 8


class KernelError(Exception):
    pass


def check_backend(
    backend: type[PagedCache], shape: CacheShape, dtype: torch.dtype, device: torch.device
) -> None:
    """Only the heads and the page size of `shape` count. Raises whatever the kernel does."""
    size = shape.page_size
    shape = shape._replace(num_layers=1, num_pages=_NUM_PAGES)
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        return torch.randn(*sizes, shape.head_dim, generator=generator).to(dtype)

    keys, values = noise(2, _NUM_PAGES * size, shape.num_kv_heads)
    tried, plain = backend(shape, dtype, device), PagedCache(shape, torch.float32, torch.device("cpu"))
    for cache in (tried, plain):
        slots = cache.locate([Segment(list(range(_NUM_PAGES)), 0, _NUM_PAGES * size)]).unbind()
        cache.write(0, slots, keys.to(cache.storage), values.to(cache.storage))

    for reads in _batches(size):
        queries = noise(sum(read.stop - read.start for read in reads), shape.num_heads)
        for window in (None, _WINDOW):
            got, wanted = (
                cache.attend(0, cache.plan(reads), queries.to(cache.storage), window)
                for cache in (tried, plain)
            )
            if not (error := relative_error(got.flatten(1), wanted.flatten(1))) <= 0.03:
                raise KernelError(f"its answers differ from plain attention's by {error:.0%}")


def _batches(size: int) -> list[list[Segment]]:
    """Kernels take other paths when every sequence has one row, and when a few sequences have many keys."""
    pages, length = [5, 2, 7, 0, 3, 6, 1, 4], _NUM_PAGES * size
    short_decodes = [Segment([3, 1], size + 2, size + 3), Segment([2], 0, 1)]
    long_decode = Segment(pages[::-1], length - 1, length)
    return [
        short_decodes,
        [Segment([2, 0], size - 6, size + 6), *short_decodes, Segment([1], 0, 9)],
        [long_decode, Segment(pages, length // 2, length // 2 + 1)],
        [long_decode, Segment(pages, length - 9, length - 5)],  # a token with its drafts
        [Segment(pages, length // 2 - 40, length // 2 + 30), long_decode],  # a chunk of a prompt
    ]


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """That of the worst row."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    error: float = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
    return error
