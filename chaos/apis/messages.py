"""Reads Anthropic's messages and events as chat's chunks, which the client records."""

from typing import Any

MESSAGES = "/v1/messages"


def as_chunk(event: dict[str, Any]) -> dict[str, Any]:
    """Only text and thinking are read, since a whole message does not keep a call's arguments as written."""
    if "error" in event:
        return event
    ending = event.get("delta", event)
    blocks = event.get("content", [ending])
    delta = {
        "content": "".join(block.get("text", "") for block in blocks),
        "reasoning": "".join(block.get("thinking", "") for block in blocks),
    }
    choice = {"index": 0, "delta": delta, "token_ids": event.get("token_ids", [])}
    chunk: dict[str, Any] = {"choices": [choice | {"finish_reason": ending.get("stop_reason")}]}
    if usage := event.get("usage"):
        num_prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        chunk["usage"] = {"prompt_tokens": num_prompt_tokens, "completion_tokens": usage["output_tokens"]}
    return chunk
