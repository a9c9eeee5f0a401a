"""Results that are finite but wrong, which only the canary can detect."""

from torch import Tensor


def inject(rows: Tensor) -> None:
    rows.neg_()
