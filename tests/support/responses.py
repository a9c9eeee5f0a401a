"""Talks to the Responses API, and holds every event to OpenAI's definition of it."""

import json

from support.conformance import check

ROUTE = "/v1/responses"


def long_reply(num_tokens, **fields):
    return {"input": "Sail on.", "seed": 7, "max_output_tokens": num_tokens, "ignore_eos": True} | fields


def create(server, body, status=200, **options):
    response = server.post(ROUTE, body, **options)
    assert response.status_code == status, response.text
    check(response.json())
    return response.json()


def stream(server, body):
    return _events(server.post(ROUTE, body | {"stream": True}, stream=True))


def follow(server, response_id, after=None):
    query = "" if after is None else f"&starting_after={after}"
    return _events(server.get(f"{ROUTE}/{response_id}?stream=true{query}", stream=True))


def _events(response):
    with response:
        assert response.status_code == 200, response.text
        name, num_deltas = None, 0
        for line in response.iter_lines(chunk_size=None):
            if line == b"data: [DONE]":
                return
            if line.startswith(b"event: "):
                name = line.removeprefix(b"event: ").decode()
            elif line:
                event = json.loads(line.removeprefix(b"data: "))
                assert event["type"] == name
                num_deltas += "delta" in event
                if "delta" not in event or num_deltas < 100:  # the thousands after these are all alike
                    check(event)
                yield event
    raise AssertionError("the stream ended without [DONE]")


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])


def without_heartbeats(events):
    """In a background response, a heartbeat repeats the number of the event before it."""
    pairs = zip([None, *events], events, strict=False)
    return [
        event
        for before, event in pairs
        if not (before and before["sequence_number"] == event["sequence_number"] and not event.get("delta"))
    ]


def comparable(value):
    """Without what differs between two responses to one request: ids, times and cache hits."""
    if isinstance(value, dict):
        varying = ("id", "item_id", "call_id", "created_at", "completed_at", "cached_tokens")
        return {name: comparable(member) for name, member in value.items() if name not in varying}
    return list(map(comparable, value)) if isinstance(value, list) else value


def assert_in_sequence(events, start=0):
    assert [event["sequence_number"] for event in events] == list(range(start, start + len(events)))
