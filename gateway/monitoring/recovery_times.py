"""The histograms that the supervisor fills. They are apart from `Metrics`, which is built after it."""

from collections.abc import Iterator

from prometheus_client import Histogram
from prometheus_client.core import Metric

_EDGES_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class RecoveryTimes:
    def __init__(self) -> None:
        about = "From a fault until its engine works again."
        self._recovery = Histogram("selfright_recovery_seconds", about, registry=None, buckets=_EDGES_S)
        about = "From a reply's last token before a fault to its next."
        self._pause = Histogram("selfright_stream_pause_seconds", about, registry=None, buckets=_EDGES_S)

    def observe_recovery(self, seconds: float) -> None:
        self._recovery.observe(seconds)

    def observe_pause(self, seconds: float) -> None:
        self._pause.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._recovery.collect()
        yield from self._pause.collect()
