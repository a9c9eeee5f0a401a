"""A wild write into a live request's kept pages, which the injector has made, and then a crash."""

from torch import Tensor

from . import segfault


def inject(rows: Tensor) -> None:
    segfault.inject(rows)
