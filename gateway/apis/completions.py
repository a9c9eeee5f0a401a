"""Plain completions."""

from collections.abc import Iterable, Iterator
from functools import partial

from ...contract.jobs import Score
from ...guards.apis.body import validate
from ...guards.apis.openai import CompletionRequest
from ...supervisor.journal import JobState
from ..replies.choice import ChoiceReader, Delta, Token
from ..replies.parsing import Content
from .api import Api, Json
from .openai import OPENAI, ChoicesEncoder


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    has_null_usage = False

    def _streamed(self, delta: Delta) -> Json:
        text = "".join(piece.text for piece in delta.pieces if isinstance(piece, Content))
        return {"text": text, "logprobs": self._logprobs(delta.tokens)}

    def _unstreamed(self, reader: ChoiceReader) -> Json:
        choice: Json = {"text": reader.echoed + reader.content, "logprobs": self._logprobs(reader)}
        if (count := self._options.num_prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(reader.job_state, count)
        return choice

    def _prompt_logprobs(self, job_state: JobState, count: int) -> Iterator[Json | None]:
        yield None
        for token_id, score in zip(job_state.job.prompt_ids[1:], job_state.prompt_scores, strict=True):
            yield self._ranked(token_id, score, count)

    def _logprobs(self, tokens: Iterable[Token]) -> Json | None:
        if (count := self._options.num_logprobs) is None:
            return None
        return {
            "tokens": (self._name(token.id) for token in tokens),
            "token_logprobs": (token.score.logprob if token.score else None for token in tokens),
            "top_logprobs": (self._top_logprobs(token, count) for token in tokens),
            "text_offset": (token.offset for token in tokens),
        }

    def _top_logprobs(self, token: Token, count: int) -> dict[str, float] | None:
        """The likeliest tokens and the token itself. If two have the same text, the likelier is kept."""
        if token.score is None or token.score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*token.score.top[:count], (token.id, token.score.logprob)):
            top.setdefault(self._name(token_id), logprob)
        return top

    def _ranked(self, token_id: int, score: Score, count: int) -> Json | None:
        """vLLM's form of a prompt token's score."""
        if score.logprob is None:
            return None
        ranks = {top_id: rank for rank, (top_id, _) in enumerate(score.top, start=1)}
        return {
            str(each): {"logprob": logprob, "rank": ranks.get(each), "decoded_token": self._name(each)}
            for each, logprob in ((token_id, score.logprob), *score.top[:count])
        }


API = Api(
    name="completions",
    path="/v1/completions",
    summary="A completion, or with `stream` its chunks as events",
    bodies=(CompletionRequest,),
    parse=partial(validate, CompletionRequest),
    encoder=CompletionEncoder,
    dialect=OPENAI,
)
