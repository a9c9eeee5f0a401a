"""Chooses the attention back end and captures the graphs. Ranks call these together."""

from functools import partial

from ..contract.model import Capacity
from .attention import fast_backends
from .attention.base import PagedCache
from .attention.trial import try_backend
from .attention.varlen import VarlenCache
from .blueprint import Blueprint
from .fallback import Trials
from .graphs import DecodeGraphs
from .weights import Weights


def choose_backend(blueprint: Blueprint, weights: Weights, trials: Trials) -> type[PagedCache]:
    def check(backend: type[PagedCache]) -> None:
        for decoder in weights.decoders:
            try_backend(
                backend, decoder.cache_shape(1, 4, blueprint.page_size), decoder.dtype, decoder.device
            )

    for backend in fast_backends(blueprint.device, blueprint.dtype):
        if trials.passes(f"{backend.name} attention", partial(check, backend)):
            return backend
    return PagedCache


def capture_graphs(
    blueprint: Blueprint, weights: Weights, capacity: Capacity, trials: Trials
) -> DecodeGraphs | None:
    """The model's graphs, if it can have any. Then the draft is given its own too."""
    if blueprint.settings.enforce_eager or not isinstance(weights.decoder.cache, VarlenCache):
        return None
    max_keys = min(blueprint.limits.max_model_len, capacity.num_tokens)
    max_image_keys = min(
        blueprint.settings.max_images * capacity.cross_slots_per_image,
        capacity.num_cross_pages * capacity.page_size,
    )
    graphs = DecodeGraphs(weights.decoder, blueprint.max_sampled_rows, max_keys, max_image_keys)
    if not graphs.capture(trials):
        return None
    if weights.draft:
        draft_graphs = DecodeGraphs(weights.draft.decoder, blueprint.max_sampled_rows, max_keys, 0)
        draft_graphs.capture(Trials(trials.device))  # the leader alone has the draft
        weights.draft.run = draft_graphs.run
    return graphs
