"""Streamed requests, timed event by event."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any

from .figures import BenchError, Reply
from .servers import Server

Body = dict[str, Any]

_ROUTES = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}


def chat(content: str | list[dict[str, Any]], max_tokens: int, temperature: float = 0.0) -> Body:
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": temperature}


async def stream(server: Server, body: Body, reply: Reply | None = None) -> Reply:
    """Send one request. A caller who passes `reply` can watch it fill."""
    reply = reply or Reply()
    route = next(route for field, route in _ROUTES.items() if field in body)
    body = {**server.common_fields, **body, "stream": True, "stream_options": {"include_usage": True}}
    reply.sent_s = time.perf_counter()
    async with server.http.post(server.url + route, json=body) as response:
        if response.status != 200:
            raise BenchError(f"{route} answered {response.status}: {(await response.text())[:300]}")
        async for line in response.content:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                _record(json.loads(line[5:]), reply)
    reply.ended_s = time.perf_counter()
    if not reply.num_output_tokens:
        raise BenchError("a stream ended with no usage; the server must support stream_options.include_usage")
    return reply


def _record(event: dict[str, Any], reply: Reply) -> None:
    if event.get("error"):
        raise BenchError(f"a stream failed: {event['error']}")
    for choice in event.get("choices") or ():
        # Role announcements and keep-alives carry no text, and are no tokens.
        if text := choice.get("text") or (choice.get("delta") or {}).get("content"):
            reply.arrivals_s.append(time.perf_counter())
            reply.text += text
    if event.get("type") == "response.output_text.delta" and event["delta"]:
        reply.arrivals_s.append(time.perf_counter())
        reply.text += event["delta"]
    if response := event.get("response"):
        reply.num_prompt_tokens = response["usage"]["input_tokens"]
        reply.num_output_tokens = response["usage"]["output_tokens"]
    if usage := event.get("usage"):
        reply.num_prompt_tokens = usage["prompt_tokens"]
        reply.num_output_tokens = usage["completion_tokens"]
        reply.num_cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


async def run_users(server: Server, bodies: Sequence[Body], num_users: int) -> list[Reply]:
    """Each user sends the next request as soon as the last has ended."""
    unsent = iter(bodies)

    async def user() -> list[Reply]:
        return [await stream(server, body) for body in unsent]

    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user()) for _ in range(num_users)]
    return [reply for finished in users for reply in finished.result()]
