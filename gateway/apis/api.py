"""What an API consists of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ...contract.errors import Problem
from ...guards.apis.spec import ApiSpec
from ..replies.choice import Delta
from ..replies.cursor import Cursor

Json = dict[str, Any]


class BodyEncoder(ABC):
    """Writes one reply in an API's format, as one body."""

    def __init__(self, request_id: str, model: str, cursor: Cursor) -> None:
        self._request_id = request_id
        self._model = model
        self._cursor = cursor

    @abstractmethod
    def whole(self) -> Json:
        """The body, once the cursor is at the end. A long array should be a generator; see `documents.py`."""


class Encoder(BodyEncoder):
    """For an API that also streams: it writes events that are ready to send.

    A stream is `opening`, then `events` for each delta, then either `closing` or `failure`.
    """

    @abstractmethod
    def opening(self) -> list[bytes]: ...

    @abstractmethod
    def events(self, delta: Delta) -> list[bytes]:
        """An empty delta comes during a pause, and needs an event that keeps the stream alive."""

    @abstractmethod
    def closing(self) -> list[bytes]: ...

    @abstractmethod
    def failure(self, problem: Problem) -> list[bytes]: ...


@dataclass(frozen=True, kw_only=True)
class Api(ApiSpec):
    encoder: type[BodyEncoder] | None = None  # None if the guards give the answer, and no engine is needed
