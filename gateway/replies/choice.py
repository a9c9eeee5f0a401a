"""One choice of a reply: it reads its job's tokens from the journal, and so never notices a restart."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...contract.checks import Echo, ReplyOptions
from ...contract.jobs import Score
from ...contract.model import Vocabulary
from ...contract.structure import Expectation, ToolCall
from ...supervisor.journal import JobState
from .parsing import CallArguments, CallStart, Content, Piece, Reasoning, ReplyParser, joined
from .text import Detokenizer

_TOKENS_PER_DELTA = 16
_LOGPROBS_PER_DELTA = 400  # keeps an event's line short enough for clients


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

    @property
    def num_characters(self) -> int:
        return sum(len(piece.name if isinstance(piece, CallStart) else piece.text) for piece in self.pieces)


@dataclass
class Choice:
    """How far a choice has been read."""

    index: int
    num_tokens: int = 0  # up to a stop string; the engine may have run past it
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class ChoiceReader:
    """Keeps what it has read as UTF-8 and arrays, since an object for each token would be far larger."""

    def __init__(
        self,
        choice: Choice,
        job_state: JobState,
        options: ReplyOptions,
        vocabulary: Vocabulary,
        hidden_ids: frozenset[int],
        original: Echo | None,
    ) -> None:
        self.choice = choice
        self.job_state = job_state
        self._options = options
        self._vocabulary = vocabulary
        self._original = original
        self._detokenizer = Detokenizer(vocabulary, hidden_ids)
        self._parser = ReplyParser(
            options.reply_format,
            options.stop,
            is_streamed=options.stream,
            keeps_stop=options.include_stop_str_in_output,
            shows_special_tokens=not options.skip_special_tokens,
        )
        num_logprobs = 1 + (job_state.job.num_top_logprobs or 0)
        most_tokens = 1 if options.one_token_per_delta else _TOKENS_PER_DELTA
        self._tokens_per_delta = max(1, min(most_tokens, _LOGPROBS_PER_DELTA // num_logprobs))
        self._num_to_echo = len(job_state.job.prompt_ids) if options.echo else 0
        self._offsets = array("I")  # of each token that has been read, the echoed ones first
        self._echoed = bytearray()
        self._content = bytearray()
        self._thought = bytearray()
        self._calls: list[tuple[str, bytearray]] = []

    @property
    def echoed(self) -> str:
        return self._echoed.decode()

    @property
    def content(self) -> str:
        return self._content.decode()

    @property
    def thought(self) -> str:
        return self._thought.decode()

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(name, arguments.decode()) for name, arguments in self._calls]

    @property
    def expectation(self) -> Expectation | None:
        """What the finished choice has to satisfy. Even without a constraint, arguments are JSON."""
        return self._options.expectation or (Expectation("tools") if self._parser.has_broken_call else None)

    def __iter__(self) -> Iterator[Token]:
        """The tokens that have been read."""
        return map(self._token, range(len(self._offsets)))

    def read(self) -> Delta | None:
        """The next part of the choice, or None if there is none yet."""
        choice, job = self.choice, self.job_state.job
        if choice.finish_reason or (
            len(job.output_ids) == choice.num_tokens and not self.job_state.finish_reason
        ):
            return None
        if len(self._offsets) < self._num_to_echo:
            return self._echo()
        delta, parser = Delta(choice.index), self._parser
        pieces: list[Piece] = []
        for token_id in job.output_ids[choice.num_tokens : choice.num_tokens + self._tokens_per_delta]:
            delta.tokens.append(self._next_token(self._detokenizer.num_characters))
            choice.num_tokens += 1
            pieces += parser.feed(
                self._text_of(token_id), may_stop=choice.num_tokens > job.sampling.min_tokens
            )
            if parser.stop:
                break
        if parser.stop or (self.job_state.finish_reason and choice.num_tokens == len(job.output_ids)):
            self._finish(delta, pieces)
        else:
            self._add(delta, pieces)
        return delta

    def _next_token(self, offset: int) -> Token:
        self._offsets.append(offset)
        return self._token(len(self._offsets) - 1)

    def _token(self, index: int) -> Token:
        job_state, offset = self.job_state, self._offsets[index]
        if index < self._num_to_echo:
            score = job_state.prompt_scores[index - 1] if index and job_state.prompt_scores else None
            return Token(job_state.job.prompt_ids[index], score, offset)
        index -= self._num_to_echo
        return Token(
            job_state.job.output_ids[index], job_state.scores[index] if job_state.scores else None, offset
        )

    def _text_of(self, token_id: int) -> str:
        shows_stop = self._options.include_stop_str_in_output and self._options.expectation is None
        if token_id in self.job_state.job.stop_token_ids and not shows_stop:
            return ""
        is_first = self._options.drops_first_space and not self._detokenizer.num_characters
        text = self._detokenizer.feed(token_id)
        if token_id in self._options.reply_format.visible_token_ids:
            spelling = self._vocabulary.spell(token_id).decode()
            return text.removesuffix(spelling) + self._parser.markers.stand_ins[spelling]
        return text.removeprefix(" ") if is_first else text

    def _finish(self, delta: Delta, pieces: list[Piece]) -> None:
        parser = self._parser
        if not parser.stop:
            pieces += parser.feed(self._detokenizer.finish())
        pieces += parser.finish(is_cut=not parser.stop and self.job_state.finish_reason == "length")
        self._add(delta, pieces)
        reason = "stop" if parser.stop else self.job_state.finish_reason
        delta.finish_reason = "tool_calls" if reason == "stop" and self._calls else reason
        delta.stop_reason = parser.stop or self._stop_token_id()
        self.choice.finish_reason, self.choice.stop_reason = delta.finish_reason, delta.stop_reason

    def _stop_token_id(self) -> int | None:
        """As in vLLM, a stop token of the caller's is reported, and the model's own end token is not."""
        job = self.job_state.job
        last = job.output_ids[-1] if job.output_ids else None
        return last if last in job.stop_token_ids and last not in self._vocabulary.end_ids else None

    def _add(self, delta: Delta, pieces: list[Piece]) -> None:
        if not self._options.include_reasoning:
            pieces = [piece for piece in pieces if not isinstance(piece, Reasoning)]
        delta.pieces = joined(pieces)
        for piece in delta.pieces:
            match piece:
                case Content(text):
                    self._content += text.encode()
                case Reasoning(text):
                    self._thought += text.encode()
                case CallStart(_, name):
                    self._calls.append((name, bytearray()))
                case CallArguments(index, text):
                    self._calls[index][1].extend(text.encode())

    def _echo(self) -> Delta:
        """A prompt that came as text is given back exactly as it was written."""
        prompt_ids, original, start = self.job_state.job.prompt_ids, self._original, len(self._offsets)
        delta, text = Delta(self.choice.index, is_echo=True), ""
        for position in range(start, min(start + self._tokens_per_delta, len(prompt_ids))):
            offset = original.offsets[position] if original else self._detokenizer.num_characters
            delta.tokens.append(self._next_token(offset))
            text += "" if original else self._detokenizer.feed(prompt_ids[position])
        if original and start == 0:
            text, self._detokenizer.num_characters = original.text, len(original.text)
        self._echoed += text.encode()
        delta.pieces = [Content(text)] if text else []
        return delta
