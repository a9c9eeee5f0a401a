"""A back end's start-up check: short, long and mixed batches, against float32 attention on the CPU."""

import torch
from torch import Tensor

from ..device.forward_batch import Segment
from .attention import AttentionBackend
from .kv_pool import CacheSpec

_WINDOW = 5
_NUM_PAGES = 8


class KernelError(Exception):
    """A kernel ran, but its answer is wrong."""


def check_backend(
    backend: type[AttentionBackend], spec: CacheSpec, page_size: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Try such a layer with and without a window. Raises KernelError, or whatever the kernel raises."""
    specs = [spec._replace(window=None), spec._replace(window=_WINDOW)]
    num_slots = _NUM_PAGES * page_size
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        return torch.randn(*sizes, spec.head_dim, generator=generator).to(dtype)

    keys, values = noise(2, num_slots, spec.num_kv_heads)
    tried = backend.with_new_pool(specs, _NUM_PAGES, page_size, dtype, device)
    plain = AttentionBackend.with_new_pool(specs, _NUM_PAGES, page_size, torch.float32, torch.device("cpu"))
    for pool in (tried.pool, plain.pool):
        slots = pool.locate([Segment(list(range(_NUM_PAGES)), 0, num_slots)]).unbind()
        for layer in range(len(specs)):
            pool.write(layer, slots, keys.to(pool.storage), values.to(pool.storage))

    for segments in _batches(page_size):
        queries = noise(sum(segment.stop - segment.start for segment in segments), spec.num_heads)
        for layer in range(len(specs)):
            got, wanted = (
                each.attend(layer, each.metadata(segments), queries.to(each.pool.storage))
                for each in (tried, plain)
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
    """The largest relative error of any row."""
    got, wanted = got.float().cpu(), wanted.float().cpu()
    error: float = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()
    return error
