"""The arithmetic: from token arrival times to figures, and from rounds to medians and ratios."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Figures = dict[str, float]  # keyed by column heading, unit included

RATE = "output tokens/s"
FIRST_TOKEN = "first token (ms)"
INTER_TOKEN_P99 = "inter-token p99 (ms)"
MEMORY = "PSS (MB)"
TOKENS_OUT = "tokens out"


class BenchError(Exception):
    """A trial gave no figure that can be trusted."""


@dataclass
class Reply:
    """Times are of one monotonic clock. Token counts are the server's, since an event may hold several."""

    sent_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)  # of the events that carried text
    ended_s: float = 0.0
    text: str = ""
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return (self.arrivals_s[0] if self.arrivals_s else self.ended_s) - self.sent_s


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so that it is a value which was really seen."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def duration_s(replies: Sequence[Reply]) -> float:
    return max(reply.ended_s for reply in replies) - min(reply.sent_s for reply in replies)


def load_figures(replies: Sequence[Reply]) -> Figures:
    """The rate is over the whole load's duration, so it pays for queueing and for the prompts too."""
    figures = {
        RATE: sum(reply.num_output_tokens for reply in replies) / duration_s(replies),
        FIRST_TOKEN: 1000 * statistics.median(reply.first_token_s for reply in replies),
    }
    gaps_s = [later - sooner for reply in replies for sooner, later in itertools.pairwise(reply.arrivals_s)]
    if gaps_s:
        figures[INTER_TOKEN_P99] = 1000 * percentile(gaps_s, 99)
    figures["tokens in"] = statistics.mean(reply.num_prompt_tokens for reply in replies)
    figures[TOKENS_OUT] = statistics.mean(reply.num_output_tokens for reply in replies)
    return figures


def pause_s(reply: Reply, killed_s: float) -> float:
    """The longest silence that ended after the kill. The first may not be it: tokens can be under way."""
    gaps_s = [later - sooner for sooner, later in itertools.pairwise(reply.arrivals_s) if later > killed_s]
    if not gaps_s:
        raise BenchError("no text came after the kill; raise --output-tokens or use a larger model")
    return max(gaps_s)


@dataclass
class Row:
    """One configuration's results. The rows of a group are rivals, and the best stands for the group."""

    group: str
    variant: str = ""
    rounds: list[Figures] = field(default_factory=list)
    error: str | None = None

    @property
    def label(self) -> str:
        return f"{self.group} ({self.variant})" if self.variant else self.group

    def values(self, heading: str) -> list[float]:
        return [figures[heading] for figures in self.rounds if heading in figures]

    def medians(self) -> Figures:
        headings = dict.fromkeys(heading for figures in self.rounds for heading in figures)
        return {heading: statistics.median(self.values(heading)) for heading in headings}


class Ratio(NamedTuple):
    heading: str
    numerator: str  # a group
    denominator: str


@dataclass
class Outcome:
    name: str
    about: str
    headline: str
    ratios: Sequence[Ratio]
    rows: list[Row]

    def best_rows(self) -> dict[str, Row]:
        """For each group, the row with the best headline. Among rivals, that is a rate or else a time."""
        finished = [row for row in self.rows if row.rounds and not row.error]
        groups = dict.fromkeys(row.group for row in finished)
        ranked = sorted(finished, key=lambda row: row.medians()[self.headline], reverse=self.headline == RATE)
        return {group: next(row for row in ranked if row.group == group) for group in groups}

    def ratio_values(self) -> Figures:
        best = {group: row.medians() for group, row in self.best_rows().items()}
        return {
            f"{heading}, {above} / {below}": best[above][heading] / best[below][heading]
            for heading, above, below in self.ratios
            if heading in best.get(above, {}) and best.get(below, {}).get(heading)
        }
