"""How much memory a checked request and its output take in the gateway. The estimates are generous."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ...contract.bounds import TOKEN_BYTES, score_bytes
from ...contract.checks import Checked
from ...contract.jobs import Job, Output
from ...contract.sharing import JobSet
from .admission import Reservation

COPIES_TO_SEND = 2  # what goes to another process is also held as a frame until that process reads it

_CHOICE_BYTES = 2**13  # its job, job state, detokenizer and parser
_OFFSET_BYTES = 5  # in an array, with its room to grow
_BIAS_BYTES = 130  # an integer and a float in a dictionary
_CHARACTER_BYTES = 8  # up to four bytes, in the parser and in the choice
_TEXT_BYTES_PER_TOKEN = 4 * _CHARACTER_BYTES  # a token has about four characters
_RESERVED_TOKENS = 4096
_FLOAT_BYTES = 4
# Decoding a frame makes it up to 13 times larger where it holds token ids, whose number the guards bound.
_DECODED_IDS_RATIO = 13
_MAX_DECODED_IDS_BYTES = 2**28


def size_of_frame(num_bytes: int) -> int:
    """While it is buffered, cut out and decoded."""
    return 3 * num_bytes + min(_DECODED_IDS_RATIO * num_bytes, _MAX_DECODED_IDS_BYTES)


def size_of_images(checked: Checked) -> int:
    return COPIES_TO_SEND * sum(unit.num_bytes for unit in checked.units.values())


def size_of_jobs(checked: Checked) -> int:
    """What the choices share counts once."""
    shared, options = JobSet.pack(checked.jobs), checked.options
    num_ids = sum(len(prompt_ids) for prompt_ids, _ in shared.prompts)
    num_bytes = _CHOICE_BYTES * len(checked.jobs)
    for sampling, stop_token_ids, grammar, _ in shared.options:
        num_ids += len(stop_token_ids) + len(sampling.allowed_token_ids or ())
        num_ids += sum(1 + len(word) for word in sampling.bad_words)
        num_bytes += _BIAS_BYTES * len(sampling.logit_bias)
        num_bytes += COPIES_TO_SEND * len(grammar.source) if grammar else 0
    if options.echo:
        num_bytes += _OFFSET_BYTES * sum(len(job.prompt_ids) for job in checked.jobs)
    for echo in filter(None, options.echoes):
        num_ids += len(echo.offsets)
        num_bytes += _CHARACTER_BYTES * len(echo.text)
    texts = (options.stop, options.expectation, options.reply_format, checked.unknown_fields)
    num_bytes += COPIES_TO_SEND * len(options.extras)
    return num_bytes + TOKEN_BYTES * num_ids + _CHARACTER_BYTES * len(msgspec.msgpack.encode(texts))


class OutputMeter:
    """Counts a reply as it grows.

    Only its first tokens are reserved. Most chats set no max_tokens, and reserving the rest of a long context
    for each would refuse an ordinary load.
    """

    def __init__(self, reservation: Reservation, jobs: list[Job]) -> None:
        self._reservation = reservation
        self._score_bytes = score_bytes(jobs[0].num_top_logprobs)
        num_tokens = sum(min(job.max_tokens, _RESERVED_TOKENS) for job in jobs)
        num_scores = num_tokens + sum(len(job.prompt_ids) for job in jobs if job.next_to_score)
        self._reserved = (TOKEN_BYTES + _TEXT_BYTES_PER_TOKEN) * num_tokens + self._score_bytes * num_scores
        self._reserved += sum(_FLOAT_BYTES * (job.embedding_size or 0) for job in jobs)
        self._used = 0
        self._cursor_bytes = _CHOICE_BYTES * len(jobs)
        self._num_cursors = 0
        reservation.hold("reserve", self._reserved)

    def add_output(self, output: Output) -> None:
        num_scores = len(output.scores) + len(output.prompt_scores)
        self._add(
            TOKEN_BYTES * len(output.token_ids) + self._score_bytes * num_scores + len(output.embedding)
        )

    def add_text(self, num_characters: int) -> None:
        self._add(_CHARACTER_BYTES * num_characters)

    def remove_text(self, num_characters: int) -> None:
        self._used -= _CHARACTER_BYTES * num_characters
        if (num_bytes := max(0, self._used - self._reserved)) < self._reservation.parts["output"]:
            self._reservation.hold("output", num_bytes)

    @contextmanager
    def counting_cursor(self) -> Iterator[None]:
        """`size_of_jobs` covers one cursor, so this counts only the others."""
        self._reservation.hold("cursors", self._cursor_bytes * self._num_cursors)
        self._num_cursors += 1
        try:
            yield
        finally:
            self._num_cursors -= 1
            self._reservation.hold("cursors", self._cursor_bytes * max(0, self._num_cursors - 1))

    def _add(self, num_bytes: int) -> None:
        self._used += num_bytes
        if self._used > self._reserved:
            self._reservation.hold("output", self._used - self._reserved)
