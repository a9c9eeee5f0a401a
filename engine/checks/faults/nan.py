"""Hidden states that are not numbers."""

import math

from torch import Tensor


def inject(rows: Tensor) -> None:
    rows.fill_(math.nan)
