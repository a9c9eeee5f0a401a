"""The client: sends one case and records the reply in the history. The checkers read it later."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

import aiohttp

from .apis.messages import MESSAGES, as_chunk
from .apis.responses import RESPONSES, ResponseReader
from .embeddings import EMBEDDINGS
from .history import Attempt, History, Manner, Purpose, Said
from .server import ServerUnderTest

_EVENTS_BEFORE_HANGING_UP = 3
_SLOW_READ_S = 0.02
_LAST_EVENTS = (b"[DONE]", b'{"type":"message_stop"}')


class Client:
    def __init__(self, server: ServerUnderTest, history: History, timeout_s: float) -> None:
        self._server = server
        self._live: dict[int, Attempt] = {}
        self._history = history
        self._timeout = aiohttp.ClientTimeout(total=timeout_s)

    @property
    def live(self) -> list[Attempt]:
        return list(self._live.values())

    async def send(self, case: int, purpose: Purpose, manner: Manner, lane: int, **fields: object) -> Attempt:
        if self._history.cases[case].route == EMBEDDINGS and manner != "impatient":
            manner = "whole"
        attempt = Attempt(case=case, purpose=purpose, manner=manner, lane=lane, began_at=self._server.now())
        self._history.attempts.append(attempt)
        self._live[id(attempt)] = attempt
        route, body = self._history.cases[case].route, self._history.cases[case].body | fields
        try:
            if route == RESPONSES:
                async with asyncio.timeout(self._timeout.total):
                    await ResponseReader(self._server, attempt, body).read()
            else:
                await self._complete(attempt, route, body)
        except TimeoutError:
            attempt.endings.append("timed out")
        except (aiohttp.ClientError, ValueError):
            attempt.endings.append("cut off")
        except asyncio.CancelledError:
            attempt.endings = attempt.endings or ["hung up"]
            raise
        finally:
            attempt.ended_at = self._server.now()
            del self._live[id(attempt)]
        return attempt

    async def _complete(self, attempt: Attempt, route: str, body: dict[str, Any]) -> None:
        if attempt.manner != "whole" and route != EMBEDDINGS:
            body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._server.http.post(
            self._server.url + route, json=body, timeout=self._timeout
        ) as reply:
            if reply.content_type == "text/event-stream":
                await self._read_stream(attempt, reply)
            else:
                self._record(attempt, await reply.json())
                attempt.endings += ["done"] if reply.status == 200 else []

    async def _read_stream(self, attempt: Attempt, reply: aiohttp.ClientResponse) -> None:
        async for line in reply.content:
            if line.startswith(b"event: ") or not (data := line.removeprefix(b"data: ").strip()):
                continue
            if data in _LAST_EVENTS:
                has_failed = attempt.endings and attempt.endings[-1] != "done"
                attempt.endings += [] if has_failed else ["done"]
                continue
            self._record(attempt, json.loads(data))
            if attempt.manner == "slow":
                await asyncio.sleep(_SLOW_READ_S)
            if (
                attempt.manner == "hang_up"
                and len(attempt.heard_at) > _EVENTS_BEFORE_HANGING_UP
                and not attempt.endings
            ):
                attempt.endings.append("hung up")
                reply.close()
                return

    def _record(self, attempt: Attempt, event: dict[str, Any]) -> None:
        if self._history.cases[attempt.case].route == MESSAGES:
            event = as_chunk(event)
        if is_progress(event):
            attempt.heard_at.append(self._server.now())
        if "error" in event:
            attempt.endings.append(event["error"]["code"])
            return
        if usage := event.get("usage"):
            attempt.usage = usage["prompt_tokens"], usage.get("completion_tokens", 0)
        for item in event.get("data", []):
            attempt.choices[item["index"]] = Said(vector=item["embedding"], finish_reasons=["stop"])
        for choice in event.get("choices", []):
            hear_choice(attempt.choices.setdefault(choice["index"], Said()), choice)


def is_progress(event: dict[str, Any]) -> bool:
    """A paused stream gets empty deltas to keep it open, and those must not hide its pause."""
    choices = event.get("choices")
    return not choices or any(choice.get("token_ids") or choice["finish_reason"] for choice in choices)


def hear_choice(said: Said, choice: dict[str, Any]) -> None:
    """Add a whole choice, or one delta of it. The same reply gives the same `Said` either way."""
    message = choice.get("delta") or choice.get("message") or {}
    said.text += choice.get("text") or message.get("content") or ""
    for part, text in _other_parts(message):
        if text:
            said.parts[part] = said.parts.get(part, "") + text
    said.token_ids += choice.get("token_ids", [])
    scores = choice.get("logprobs") or {}
    said.logprobs += scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content") or []]
    said.finish_reasons += [choice["finish_reason"]] if choice["finish_reason"] else []


def _other_parts(message: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    yield "reasoning", message.get("reasoning")
    for position, call in enumerate(message.get("tool_calls") or []):
        for field in ("name", "arguments"):
            yield f"{field} of call {call.get('index', position)}", call["function"].get(field)
