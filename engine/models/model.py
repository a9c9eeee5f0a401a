"""A backbone joined with its KV cache: the model as the runner sees it."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ...contract.model import Capacity
from ..device.forward_batch import Segment
from ..device.memory import mappable_memory
from ..device.ranks import Run
from ..kernels.attention import AttentionBackend
from ..kernels.kv_pool import FIRST_CROSS_PAGE, NULL_PAGE, CacheSpec, KVPool, in_groups, num_pool_pages
from ..kernels.state_pages import num_state_pages
from .backbone import AllReduce, Backbone, KVCache
from .weights import Weights


def _single_rank(tensor: Tensor) -> Tensor:
    return tensor


class LanguageModel:
    def __init__(
        self, backbone: Backbone, cache: KVCache, all_reduce: AllReduce, run: Run | None = None
    ) -> None:
        self.backbone, self.cache, self.all_reduce = backbone, cache, all_reduce
        self.device, self.dtype, self.shape = backbone.device, backbone.dtype, backbone.shape
        self.num_embeddings, self.num_logits = backbone.num_embeddings, backbone.num_logits
        self.page_size = cache.attention.pool.page_size
        self.embed = backbone.embed
        self.run: Run = run or partial(backbone.run, cache, all_reduce)
        self.logits = backbone.logits

    @property
    def num_groups(self) -> int:
        """Of attention layers. A sequence has a table of pages for each."""
        return 1 + max(spec.group for spec in self.cache.attention.pool.specs)

    @property
    def num_state_pages(self) -> int:
        return num_state_pages(self.backbone.state_size, self.cache.attention.pool.storage[0].nbytes)

    def new_segment(self, pages: Iterator[int], start: int, stop: int) -> Segment:
        """For a pass outside the scheduler: a sequence that takes all the pages that it needs from these."""
        first, *others = (list(islice(pages, -(-stop // self.page_size))) for _ in range(self.num_groups))
        state, next_state = (list(islice(pages, self.num_state_pages)) for _ in range(2))
        return Segment(first, start, stop, other_pages=others, state=state, next_state=next_state)

    def with_run(self, run: Run) -> "LanguageModel":
        """The same weights and cache, run another way: by CUDA graphs, or together with the other ranks."""
        return LanguageModel(self.backbone, self.cache, self.all_reduce, run)


class Models(NamedTuple):
    """The served model and its draft model. Both caches use the same page numbers."""

    target: LanguageModel
    draft: LanguageModel | None

    @classmethod
    def allocate(
        cls,
        weights: Weights,
        backend: type[AttentionBackend],
        capacity: Capacity,
        all_reduce: AllReduce | None = None,
    ) -> "Models":
        """Give each backbone a new cache. The draft is never sharded, so it needs no all-reduce."""
        target, draft = weights.target, weights.draft
        return cls(
            LanguageModel(target, _new_cache(target, backend, capacity), all_reduce or _single_rank),
            LanguageModel(draft, _new_cache(draft, backend, capacity), _single_rank) if draft else None,
        )

    @property
    def pool_groups(self) -> list[list[KVPool]]:
        """Pools that share their page numbers: first those for tokens, and then any for cross-attention."""
        cross = self.target.cache.cross_attention
        return [[model.cache.attention.pool for model in self if model], *([[cross.pool]] if cross else [])]

    @property
    def cache_bytes(self) -> int:
        return sum(model.cache.num_bytes for model in self if model)


def _new_cache(backbone: Backbone, backend: type[AttentionBackend], capacity: Capacity) -> KVCache:
    def over(specs: list[CacheSpec], num_pages: int) -> AttentionBackend:
        attention = backend.with_new_pool(
            specs, num_pages, capacity.page_size, backbone.dtype, backbone.device, mappable_memory
        )
        attention.pool.clear([NULL_PAGE])
        return attention

    cross_specs = backbone.cross_cache_specs
    return KVCache(
        over(in_groups(backbone.cache_specs, capacity.layout), num_pool_pages(capacity)),
        over(cross_specs, FIRST_CROSS_PAGE + capacity.num_cross_pages) if cross_specs else None,
    )
