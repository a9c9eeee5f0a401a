"""One choice of a reply: it reads its job's tokens from the journal, and so never notices a restart."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..contract.checks import Echo, ReplyOptions
from ..contract.jobs import Score
from ..contract.model import Vocabulary
from ..contract.structure import ToolCall
from ..supervisor.journal import Track
from .parsing import CallArguments, CallStart, Content, Piece, ReplyParser
from .text import Detokenizer, StopScanner

_TOKENS_PER_DELTA = 16  # with 20 rivals each, they still make a short line


class Token(NamedTuple):
    id: int
    score: Score | None
    offset: int  # in characters


@dataclass
class Delta:
    index: int
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    is_echo: bool = False
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Choice:
    def __init__(
        self, index: int, track: Track, options: ReplyOptions, vocabulary: Vocabulary, written: Echo | None
    ) -> None:
        self.index = index
        self.track = track
        self.num_tokens = 0  # up to a stop string; the engine may have run past it
        self.finish_reason: str | None = None
        self._options = options
        self._end_ids = vocabulary.end_ids
        self._written = written
        hidden_ids = vocabulary.special_ids - options.reply_format.visible_token_ids
        self._detokenizer = Detokenizer(
            vocabulary, hidden_ids if options.skip_special_tokens else frozenset()
        )
        self._scanner = StopScanner(options.stop, keeps_stop=options.include_stop_str_in_output)
        self._parser = ReplyParser(options.reply_format)
        self._num_echoed = 0 if options.echo else len(track.job.prompt_ids)
        self._content: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(name, "".join(arguments)) for name, arguments in self._calls]

    def read(self) -> Delta | None:
        """The next part of the choice, or None if there is none yet."""
        job = self.track.job
        if self.finish_reason or (len(job.output_ids) == self.num_tokens and not self.track.finish_reason):
            return None
        if self._num_echoed < len(job.prompt_ids):
            return self._echo()
        delta, text = Delta(self.index), ""
        for token_id in job.output_ids[self.num_tokens : self.num_tokens + _TOKENS_PER_DELTA]:
            score = self.track.scores[self.num_tokens] if self.track.scores else None
            delta.tokens.append(Token(token_id, score, self._detokenizer.num_characters))
            self.num_tokens += 1
            text += self._scanner.feed(
                self._spell(token_id), may_stop=self.num_tokens > job.sampling.min_tokens
            )
            if self._scanner.found:
                break
        if self._scanner.found or (self.track.finish_reason and self.num_tokens == len(job.output_ids)):
            self._finish(delta, text)
        else:
            self._add(delta, self._parser.feed(text))
        return delta

    def _spell(self, token_id: int) -> str:
        shows_stop = self._options.include_stop_str_in_output and self._options.expectation is None
        if token_id in self.track.job.stop_token_ids and not shows_stop:
            return ""
        is_first = self._options.drops_first_space and not self._detokenizer.num_characters
        text = self._detokenizer.feed(token_id)
        return text.removeprefix(" ") if is_first else text

    def _finish(self, delta: Delta, text: str) -> None:
        if not self._scanner.found:
            text += self._scanner.finish() + self._detokenizer.finish()
        self._add(delta, self._parser.feed(text) + self._parser.finish())
        self.finish_reason = "stop" if self._scanner.found else self.track.finish_reason
        if self.finish_reason == "stop" and self._calls:
            self.finish_reason = "tool_calls"
        delta.finish_reason, delta.stop_reason = (
            self.finish_reason,
            self._scanner.found or self._stop_token_id(),
        )

    def _stop_token_id(self) -> int | None:
        """As in vLLM, the caller's own stop token is a reason and the model's end token is none."""
        job = self.track.job
        last = job.output_ids[-1] if job.output_ids else None
        return last if last in job.stop_token_ids and last not in self._end_ids else None

    def _add(self, delta: Delta, pieces: list[Piece]) -> None:
        delta.pieces = pieces
        for piece in pieces:
            match piece:
                case Content(text):
                    self._content.append(text)
                case CallStart(_, name):
                    self._calls.append((name, []))
                case CallArguments(index, text):
                    self._calls[index][1].append(text)

    def _echo(self) -> Delta:
        """A prompt that came as text is given back exactly as it was written."""
        prompt_ids, scores, written = self.track.job.prompt_ids, self.track.prompt_scores, self._written
        start, stop = self._num_echoed, min(self._num_echoed + _TOKENS_PER_DELTA, len(prompt_ids))
        delta, text = Delta(self.index, is_echo=True), ""
        for position in range(start, stop):
            score = scores[position - 1] if position and scores else None
            offset = written.offsets[position] if written else self._detokenizer.num_characters
            delta.tokens.append(Token(prompt_ids[position], score, offset))
            text += "" if written else self._detokenizer.feed(prompt_ids[position])
        self._num_echoed = stop
        if written and start == 0:
            text, self._detokenizer.num_characters = written.text, len(written.text)
        delta.pieces = [Content(text)] if text else []
        return delta
