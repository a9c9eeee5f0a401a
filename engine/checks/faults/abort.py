"""A library that aborts the process."""

import os

from torch import Tensor


def inject(rows: Tensor) -> None:
    os.abort()
