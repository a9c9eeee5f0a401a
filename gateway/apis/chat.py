"""Chat completions."""

import secrets
from collections.abc import Iterable
from functools import partial

from ...guards.apis.body import validate
from ...guards.apis.openai import ChatRequest
from ..replies.choice import ChoiceReader, Delta, Token
from ..replies.parsing import CallArguments, CallStart, Content, Piece, Reasoning
from .api import Api, Json
from .openai import OPENAI, ChoicesEncoder


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_null_usage = True

    def opening(self) -> list[bytes]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **opening}) for index in range(len(self._cursor.readers))]

    def _streamed(self, delta: Delta) -> Json:
        return {
            "delta": _change(delta.pieces[0]) if delta.pieces else {},
            "logprobs": self._logprobs(delta.tokens) if delta.tokens else None,
        }

    def _unstreamed(self, reader: ChoiceReader) -> Json:
        calls = [_call(call.name, call.arguments) for call in reader.tool_calls]
        message: Json = {
            "role": "assistant",
            "content": reader.content or (None if calls else ""),
            "refusal": None,
        }
        if thought := reader.thought:
            message |= _change(Reasoning(thought))
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": self._logprobs(reader)}

    def _logprobs(self, tokens: Iterable[Token]) -> Json | None:
        if self._options.num_logprobs is None:
            return None
        entries = (
            self._entry(token_id, score.logprob)
            | {"top_logprobs": [self._entry(*likely) for likely in score.top]}
            for token_id, score, _ in tokens
            if score
        )
        return {"content": entries, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        return {
            "token": self._name(token_id),
            "logprob": logprob,
            "bytes": list(self._vocabulary.spell(token_id)),
        }


def _change(piece: Piece) -> Json:
    match piece:
        case Content(text):
            return {"content": text}
        case Reasoning(text):
            # Some clients read one name, and some the other.
            return {"reasoning": text, "reasoning_content": text}
        case CallStart(index, name):
            return {"tool_calls": [{"index": index, **_call(name, "")}]}
        case CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


API = Api(
    name="chat",
    path="/v1/chat/completions",
    summary="A chat completion, or with `stream` its chunks as events",
    bodies=(ChatRequest,),
    parse=partial(validate, ChatRequest),
    encoder=ChatEncoder,
    dialect=OPENAI,
)
