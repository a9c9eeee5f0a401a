"""Tokens to text, a piece at a time. The pieces add up to the same text however the tokens arrive."""

import codecs

from ...contract.model import Vocabulary


class Detokenizer:
    """Holds back the bytes of a character that spans tokens."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: frozenset[int]) -> None:
        self.num_characters = 0
        self._vocabulary = vocabulary
        self._hidden_ids = hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token_id: int) -> str:
        text = "" if token_id in self._hidden_ids else self._decoder.decode(self._vocabulary.spell(token_id))
        self.num_characters += len(text)
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...], *, keeps_stop: bool) -> None:
        self.found: str | None = None
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""
        self._num_matched = [0] * len(stops)  # how much of each stop the text ends with

    def feed(self, new: str, *, may_stop: bool) -> str:
        """The text that is now safe to send."""
        if not self._stops:
            return new
        text = self._held + new
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            self._held = ""
            return text[: end if self._keeps_stop else start]
        self._num_matched = [
            len(text) - _partial_match_start(text, stop, len(self._held) - num_matched)
            for stop, num_matched in zip(self._stops, self._num_matched, strict=True)
        ]
        safe = len(text) - max(self._num_matched)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str, earliest: int) -> int:
    """The first position from which the rest of `text` is a prefix of `stop`, or else its length."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
