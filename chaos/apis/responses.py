"""The client's side of the Responses API. A background response whose stream breaks is picked up again."""

import asyncio
import json
from typing import Any

import aiohttp

from ..history import Attempt, Event, Said
from ..server import ServerUnderTest

RESPONSES = "/v1/responses"

_EVENTS_BEFORE_LEAVING = 6
_SLOW_READ_S = 0.005
_RETRY_S = 0.1
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponseReader:
    """Records one attempt. Only a background response is left early, since only its end names its tokens."""

    def __init__(self, server: ServerUnderTest, attempt: Attempt, body: dict[str, Any]) -> None:
        self._server = server
        self._attempt = attempt
        self._body = body
        self._is_background = bool(body.get("background"))
        self._said = Said()
        self._num_calls = 0
        self._url = ""  # of a background response, once its id is known
        self._is_over = False

    async def read(self) -> None:
        body = self._body | {"stream": self._attempt.manner != "whole"}
        await self._ask("POST", RESPONSES, json=body)
        while self._url and not self._is_over:
            self._attempt.num_reconnections += 1
            after = self._attempt.events[-1].number if self._attempt.events else -1
            await self._ask("GET", self._url, params={"stream": "true", "starting_after": after})
        if not self._is_over:
            self._attempt.endings.append("cut off")

    async def _ask(self, method: str, route: str, **options: Any) -> None:
        server = self._server
        deaths, was_restarting = server.num_deaths, server.is_restarting
        try:
            async with server.http.request(
                method, server.url + route, timeout=aiohttp.ClientTimeout(), **options
            ) as reply:
                if reply.content_type == "text/event-stream":
                    await self._read_stream(reply)
                else:
                    self._hear_body(await reply.json())
        except aiohttp.ClientError:
            # Only the gateway's death excuses a broken connection.
            if not (self._url and (was_restarting or server.num_deaths > deaths)):
                raise
            await asyncio.sleep(_RETRY_S)

    async def _read_stream(self, reply: aiohttp.ClientResponse) -> None:
        attempt = self._attempt
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            self._hear_event(json.loads(line.removeprefix(b"data: ")))
            if attempt.manner == "slow":
                await asyncio.sleep(_SLOW_READ_S)
            leaves = attempt.manner == "hang_up" and self._url and not attempt.num_reconnections
            if leaves and len(attempt.events) == _EVENTS_BEFORE_LEAVING:
                reply.close()
                return

    def _hear_body(self, body: dict[str, Any]) -> None:
        if "id" not in body:
            self._attempt.endings.append(body["error"]["code"])
            self._is_over = True
        elif self._is_background:
            self._url = f"{RESPONSES}/{body['id']}"
        else:
            for item in body["output"]:
                self._hear_item(item)
                texts = (part["text"] for part in item.get("content", []))
                self._hear_text(item["type"], item.get("arguments") or "".join(texts))
            self._hear_end(body)

    def _hear_event(self, event: dict[str, Any]) -> None:
        attempt, kind, delta = self._attempt, event["type"], event.get("delta", "")
        if self._is_background:
            heard = Event(event["sequence_number"], kind, delta)
            if attempt.events and is_heartbeat(heard, attempt.events[-1]):
                return
            attempt.events.append(heard)
            if kind == "response.created":
                self._url = f"{RESPONSES}/{event['response']['id']}"
        if delta:
            attempt.heard_at.append(self._server.now())
            self._hear_text(kind.removeprefix("response."), delta)
        elif kind == "response.output_item.added":
            self._hear_item(event["item"])
        elif kind in _LAST_EVENTS:
            self._hear_end(event["response"])

    def _hear_item(self, item: dict[str, Any]) -> None:
        if item["type"] == "function_call":
            self._said.parts[f"name of call {self._num_calls}"] = item["name"]
            self._num_calls += 1

    def _hear_text(self, kind: str, text: str) -> None:
        """`kind` is the type of an item, or of its deltas."""
        if kind.startswith(("message", "output_text")):
            self._said.text += text
        elif text:
            part = "reasoning" if kind.startswith("reasoning") else f"arguments of call {self._num_calls - 1}"
            self._said.parts[part] = self._said.parts.get(part, "") + text

    def _hear_end(self, response: dict[str, Any]) -> None:
        attempt, error, self._is_over = self._attempt, response["error"], True
        attempt.heard_at.append(self._server.now())
        attempt.endings.append(error["selfright_code"] if error else "done")
        attempt.usage = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
        self._said.token_ids = response.get("token_ids", [])
        self._said.finish_reasons.append(response["status"])
        attempt.choices[0] = self._said


def is_heartbeat(event: Event, before: Event) -> bool:
    """It keeps a paused stream open, under the number of the event before it."""
    adds_nothing = event.type.endswith((".delta", ".queued", ".in_progress")) and not event.delta
    return adds_nothing and event.number == before.number
