"""min_p, top_k and top_p, as the least weight that each row keeps.

Weights are added up as integers. A sum of floats depends on the order of its terms, which a kernel chooses by
the batch's shape, so a row's cut-off would depend on its batch-mates.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...contract.jobs import Sampling
from .upload import replace_rows, select_rows, upload

_FIXED_POINT_ONE = 2.0**40  # leaves room for a vocabulary of 2**22
_MAX_SMALL_TOP_K = 1024
_FIRST_NUCLEUS_GUESS = 256


def truncate(blocks: Tensor, samplings: Sequence[Sampling]) -> None:
    """Zero what min_p, top_k and top_p exclude, in that order.

    `blocks` holds the weights as [rows, blocks, entries], and each row's largest is 1.
    """
    if any(sampling.min_p for sampling in samplings):
        min_p = upload(np.array([sampling.min_p for sampling in samplings], np.float32), blocks.device)
        _zero_below(blocks, min_p)
    # Rows with a small top_k go apart, so that they never pay for another row's sort.
    small, other = [], []
    for row, sampling in enumerate(samplings):
        if sampling.temperature and 0 < sampling.top_k <= _MAX_SMALL_TOP_K:
            small.append(row)
        elif sampling.temperature and (sampling.top_k or sampling.top_p < 1):
            other.append(row)
    for rows in filter(None, (small, other)):
        some = select_rows(blocks, rows)
        _zero_below(some, _floors(some, [samplings[row] for row in rows]))
        replace_rows(blocks, rows, some)


def _floors(blocks: Tensor, samplings: list[Sampling]) -> Tensor:
    weights = blocks.flatten(1)
    width = weights.shape[1]
    on_host = np.array([(min(each.top_k, width), each.top_p) for each in samplings], np.float32)
    top_k, top_p = upload(on_host, weights.device).split(1, dim=1)
    last_of_top_k = (top_k.long() - 1).clamp_(min=0)
    count = int(on_host[:, 0].max())
    whole = None
    if not on_host[:, 0].all():
        whole = _fixed_point(blocks.sum(-1)).sum(-1, keepdim=True)
        # A CPU sorts slowly, so it tries the few largest weights first. On a GPU, each try would mean a wait.
        count = min(max(count, _FIRST_NUCLEUS_GUESS), width) if weights.is_cpu else width
    while True:
        largest = weights.topk(count).values if count < width else weights.sort(descending=True).values
        running = _fixed_point(largest).cumsum_(-1)
        mass = running.gather(1, last_of_top_k)
        if whole is not None:
            mass = mass.where(top_k > 0, whole)
        last = torch.searchsorted(running, torch.minimum((mass.double() * top_p).long(), mass))
        if whole is None or count == width or (last < count).all():
            return largest.gather(1, last.clamp_(max=count - 1))
        count = min(16 * count, width)


def _fixed_point(weights: Tensor) -> Tensor:
    return (weights * _FIXED_POINT_ONE).nan_to_num_(0).long()


def _zero_below(blocks: Tensor, floors: Tensor) -> None:
    blocks.masked_fill_(blocks < floors.view(-1, 1, 1), 0)
