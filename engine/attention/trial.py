"""A back end's start-up check: a small mixed batch, against plain attention in float32 on the CPU."""

import torch
from torch import Tensor

from ..layout import Read
from .base import CacheShape, PagedCache

_WINDOW = 5


class KernelError(Exception):
    pass


def try_backend(
    backend: type[PagedCache], shape: CacheShape, dtype: torch.dtype, device: torch.device
) -> None:
    """Only the heads and the page size of `shape` count. Raises whatever the kernel does."""
    size = shape.page_size
    shape = shape._replace(num_layers=1, num_pages=4)
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        return torch.randn(*sizes, shape.head_dim, generator=generator).to(dtype)

    keys, values = noise(2, 4 * size, shape.num_kv_heads)
    tried, plain = backend(shape, dtype, device), PagedCache(shape, torch.float32, torch.device("cpu"))
    for cache in (tried, plain):
        slots = cache.locate([Read([0, 1, 2, 3], 0, 4 * size)]).unbind()
        cache.write(0, slots, keys.to(cache.storage), values.to(cache.storage))

    decoding = [Read([3, 1], size + 2, size + 3), Read([2], 0, 1)]
    # Kernels take another path when every sequence has one row.
    for reads in (decoding, [Read([2, 0], size - 6, size + 6), *decoding, Read([1], 0, 9)]):
        queries = noise(sum(read.stop - read.start for read in reads), shape.num_heads)
        for window in (None, _WINDOW):
            got, wanted = (
                cache.attend(0, cache.plan(reads), queries.to(cache.storage), window)
                for cache in (tried, plain)
            )
            if not (error := relative_error(got.flatten(1), wanted.flatten(1))) <= 0.03:
                raise KernelError(f"its answers differ from plain attention's by {error:.0%}")


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """That of the worst row."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    error: float = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
    return error
