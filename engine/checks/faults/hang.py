"""A step that never ends."""

import threading

from torch import Tensor


def inject(rows: Tensor) -> None:
    threading.Event().wait()
