"""What OpenAI's APIs have in common: the error, and the chunks and usage of both kinds of completion."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import msgspec
from pydantic import BaseModel

from ...contract.errors import HTTP_STATUS, Code, Problem
from ...guards.apis.spec import BEARER, Dialect
from ..replies.choice import ChoiceReader, Delta
from ..replies.cursor import Cursor
from ..replies.parsing import CallStart
from .api import Encoder, Json
from .documents import as_event

_MAX_CHARACTERS = 8192  # in one chunk: a line over 128 KiB breaks some clients
_DONE = b"data: [DONE]\n\n"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: Code


class Error(BaseModel):
    error: ErrorDetail


def _error(problem: Problem) -> Error:
    status = HTTP_STATUS[problem.code]
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return Error(
        error=ErrorDetail(message=problem.message, type=kind, param=problem.param, code=problem.code)
    )


OPENAI = Dialect(error_model=Error, error=_error, key_headers=(BEARER,))


class ChoicesEncoder(Encoder):
    """For the APIs whose chunks and bodies have a list of `choices`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_null_usage: ClassVar[bool]  # whether OpenAI's schema for a chunk allows it

    def __init__(self, request_id: str, model: str, cursor: Cursor) -> None:
        super().__init__(request_id, model, cursor)
        self._head = {"id": f"{self.id_prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._options = cursor.options
        self._vocabulary = cursor.vocabulary

    def opening(self) -> list[bytes]:
        return []

    def events(self, delta: Delta) -> list[bytes]:
        return [self._chunk(self._streamed(part) | self._ending(part)) for part in _split(delta)]

    def closing(self) -> list[bytes]:
        if not self._options.include_usage:
            return [_DONE]
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [as_event(usage), _DONE]

    def failure(self, problem: Problem) -> list[bytes]:
        return [as_event(_error(problem).model_dump()), _DONE]

    def whole(self) -> Json:
        choices = (self._whole_choice(reader) for reader in self._cursor.readers)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _whole_choice(self, reader: ChoiceReader) -> Json:
        choice, job = reader.choice, reader.job_state.job
        ending = Delta(choice.index, finish_reason=choice.finish_reason, stop_reason=choice.stop_reason)
        whole = self._unstreamed(reader) | self._ending(ending)
        if self._options.return_token_ids:
            whole |= {"prompt_token_ids": job.prompt_ids, "token_ids": job.output_ids[: choice.num_tokens]}
        return whole

    @abstractmethod
    def _streamed(self, delta: Delta) -> Json:
        """A chunk's choice. The delta has one piece at most."""

    @abstractmethod
    def _unstreamed(self, reader: ChoiceReader) -> Json: ...

    def _ending(self, delta: Delta) -> Json:
        ending: Json = {"index": delta.index, "finish_reason": delta.finish_reason}
        if delta.stop_reason is not None:
            ending["stop_reason"] = delta.stop_reason
        if self._options.return_token_ids:
            ending["prompt_token_ids" if delta.is_echo else "token_ids"] = [
                token.id for token in delta.tokens
            ]
        return ending

    def _chunk(self, choice: Json) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self._options.continuous_usage:
            chunk["usage"] = self._usage()
        elif self._options.include_usage and self.has_null_usage:
            chunk["usage"] = None
        return as_event(chunk)

    def _usage(self) -> Json:
        prompt, completion = self._cursor.num_prompt_tokens, self._cursor.num_completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._cursor.num_cached_tokens},
        }

    def _name(self, token_id: int) -> str:
        if self._options.return_tokens_as_token_ids or token_id >= len(self._vocabulary.token_bytes):
            return f"token_id:{token_id}"
        spelling = self._vocabulary.spell(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _split(delta: Delta) -> Iterator[Delta]:
    """Splits it into deltas of one short piece each. The last has the tokens and the ending."""
    pieces = []
    for piece in delta.pieces:
        if isinstance(piece, CallStart) or len(piece.text) <= _MAX_CHARACTERS:
            pieces.append(piece)
            continue
        for start in range(0, len(piece.text), _MAX_CHARACTERS):
            pieces.append(msgspec.structs.replace(piece, text=piece.text[start : start + _MAX_CHARACTERS]))
    for piece in pieces[:-1]:
        yield Delta(delta.index, [piece], is_echo=delta.is_echo)
    yield replace(delta, pieces=pieces[-1:]) if len(pieces) > 1 else delta
