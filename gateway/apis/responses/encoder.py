"""Turns a reply's deltas into a response and its numbered events.

The events are a function of the response's id and of the deltas: no id is drawn and no clock is read until
the end. So a server that reads the same tokens again, one at a time, arrives at the same events.
"""

import hashlib
import zlib

import msgspec
from msgspec.structs import replace

from ....contract.checks import Checked
from ....contract.errors import Problem
from ....contract.responses import DeclaredTool, Item, ResponseOptions
from ...replies.choice import Delta, Token
from ...replies.cursor import Cursor
from ...replies.parsing import CallArguments, CallStart, Content, Piece, Reasoning
from ..api import Encoder, Json
from ..documents import encode
from .ending import DONE, as_numbered_event, ending_fields, last_events
from .items import CustomCall, Event, FunctionCall, Message, OutputItem, Thought, ThoughtAsSummary

_CHARACTER_BYTES = 4
_LOWEST_LOGPROB = -9999.0  # OpenAI's value for a token that cannot occur


class ResponseEncoder(Encoder):
    def __init__(
        self, response_id: str, model: str, cursor: Cursor, options: ResponseOptions, created_at: float
    ) -> None:
        super().__init__(response_id, model, cursor)
        self.response_id = response_id
        self.num_events = 0
        self.checksum = 0  # of the events' types and text, which no later release may change in mid-reply
        self.num_bytes = len(options.settings)  # that it holds
        self._tools = options.tools
        self._thought_type = ThoughtAsSummary if options.thinks_in_summary else Thought
        self._reader = cursor.readers[0]
        self._items: list[OutputItem] = []
        self._logprobs = bytearray()  # of the tokens whose text has not been sent yet
        self._num_reasoning_tokens = 0
        sampling = self._reader.job_state.job.sampling
        self._head: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(created_at),
            "completed_at": None,
            "status": "queued" if options.background else "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": cursor.options.adapter or model,
            "service_tier": "default",
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            **msgspec.json.decode(options.settings, type=dict[str, msgspec.Raw]),
        }

    @property
    def status(self) -> str:
        return str(self._head["status"])

    @property
    def output(self) -> list[Item]:
        return [Item(item.id, encode(item.as_json())) for item in self._items]

    def opening(self) -> list[bytes]:
        response = {"response": self.begun()}
        return self._number([("created", response), (self.status, response)])

    def events(self, delta: Delta) -> list[bytes]:
        if not (delta.tokens or delta.finish_reason):
            return self._number([self._heartbeat()])
        events: list[Event] = []
        if self.status == "queued":
            self._head["status"] = "in_progress"
            events.append(("in_progress", {"response": self.begun()}))
        if self._cursor.options.num_logprobs is not None:
            scores = b"".join(map(self._score, delta.tokens))
            self._logprobs += scores
            self.num_bytes += len(scores)
        self.num_bytes += _CHARACTER_BYTES * delta.num_characters
        for piece in delta.pieces:
            events += self._add(piece)
        if self._items and isinstance(self._items[-1], self._thought_type):
            self._num_reasoning_tokens += len(delta.tokens)
        return self._number(events)

    def heartbeat(self) -> bytes:
        """For one reader of a background response. It repeats the last event's number."""
        kind, fields = self._heartbeat()
        return as_numbered_event(f"response.{kind}", self.num_events - 1, fields)

    def closing(self) -> list[bytes]:
        return [*self.end_output(), *self.end(), DONE]

    def failure(self, problem: Problem) -> list[bytes]:
        return [*self.end_output(problem), *self.end(problem), DONE]

    def end_output(self, problem: Problem | None = None) -> list[bytes]:
        """Settles the response, and closes its last item. A reply that has not finished was cancelled."""
        finish_reason = self._reader.choice.finish_reason
        status = {None: "cancelled", "length": "incomplete"}.get(finish_reason, "completed")
        self._head |= ending_fields("failed" if problem else status, problem)
        if problem:
            return []  # agents act on an item once it is done
        events = self._open(Message(*self._next_place())) if finish_reason and not self._items else []
        for item in self._items[-1:]:
            events += item.close("completed" if status == "completed" else "incomplete")
        return self._number(events)

    def end(self, problem: Problem | None = None) -> list[bytes]:
        events = last_events(self.whole(), self.num_events, problem)
        self.num_events += len(events)
        return events

    def note_not_stored(self) -> None:
        self._head["store"] = False

    def begun(self) -> Json:
        """The response before it has any output."""
        return {**self._head, "output": [], "usage": usage_of(0, 0, 0, 0)}

    def whole(self) -> Json:
        cursor, num_tokens = self._cursor, self._reader.choice.num_tokens
        usage = usage_of(
            cursor.num_prompt_tokens, cursor.num_cached_tokens, num_tokens, self._num_reasoning_tokens
        )
        whole = {**self._head, "output": [item.as_json() for item in self._items], "usage": usage}
        if cursor.options.return_token_ids:
            whole["token_ids"] = self._reader.job_state.job.output_ids[:num_tokens]
        return whole

    def _heartbeat(self) -> Event:
        """An event that changes nothing. Some SDKs reset their output to that of a `response.in_progress`."""
        return self._items[-1].delta("") if self._items else (self.status, {"response": self.begun()})

    def _add(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        last = self._items[-1] if self._items else None
        logprobs, self._logprobs = self._logprobs, bytearray()
        match piece:
            case Content(text):
                if not isinstance(last, Message):
                    events = self._open(last := Message(*self._next_place()))
                return events + (last.add_scored(text, logprobs) if logprobs else last.add(text))
            case Reasoning(text):
                if not isinstance(last, self._thought_type):
                    events = self._open(self._thought_type(*self._next_place()))
                return events + self._items[-1].add(text)
            case CallStart(_, name):
                tool = self._tools.get(name) or DeclaredTool(name)
                return self._open((CustomCall if tool.is_custom else FunctionCall)(*self._next_place(), tool))
            case CallArguments(_, text):
                return self._items[-1].add(text)

    def _next_place(self) -> tuple[str, int]:
        """The next item's id, which tells nothing of the response's, and its index."""
        index = len(self._items)
        return hashlib.sha256(f"{self.response_id}/{index}".encode()).hexdigest()[:48], index

    def _open(self, item: OutputItem) -> list[Event]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()

    def _number(self, events: list[Event]) -> list[bytes]:
        encoded = []
        for kind, fields in events:
            encoded.append(as_numbered_event(f"response.{kind}", self.num_events, fields))
            self.num_events += 1
            self.checksum = zlib.crc32(f"{kind} {fields.get('delta', '')}".encode(), self.checksum)
        return encoded

    def _score(self, token: Token) -> bytes:
        assert token.score is not None
        top = [self._logprob(*likely) for likely in token.score.top]
        return encode(self._logprob(token.id, token.score.logprob) | {"top_logprobs": top}) + b","

    def _logprob(self, token_id: int, logprob: float | None) -> Json:
        spelling = self._cursor.vocabulary.spell(token_id)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": _LOWEST_LOGPROB if logprob is None else max(logprob, _LOWEST_LOGPROB),
            "bytes": list(spelling),
        }


def split_options(checked: Checked) -> tuple[Checked, ResponseOptions, list[Item]]:
    """The request as it is submitted, its encoder's options, and the items that are only to be stored."""
    options = msgspec.msgpack.decode(checked.options.extras, type=ResponseOptions)
    reply_options = replace(checked.options, extras=b"", one_token_per_delta=True)
    return replace(checked, options=reply_options), replace(options, items=[]), options.items


def usage_of(num_input: int, num_cached: int, num_output: int, num_reasoning: int) -> Json:
    return {
        "input_tokens": num_input,
        "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
        "output_tokens": num_output,
        "output_tokens_details": {"reasoning_tokens": num_reasoning},
        "total_tokens": num_input + num_output,
    }
