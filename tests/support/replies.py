"""Request bodies, and replies reduced to what must be the same however they were delivered."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support.server import wait_for


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def text_part(text):
    return {"type": "text", "text": text}


class Said(NamedTuple):
    text: str
    token_ids: list  # if the request has return_token_ids
    calls: list  # of [name, arguments]
    finish_reason: str


class Outcome(NamedTuple):
    choices: list
    prompt_tokens: int
    completion_tokens: int


def outcome_of(document):
    """Of a whole reply."""
    choices = [each | {"delta": each.get("message", {})} for each in document["choices"]]
    return outcome_of_events([document | {"choices": choices}])


def outcome_of_events(events):
    choices, usage = {}, None
    for event in events:
        assert "error" not in event, event
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            said, delta = choices.get(choice["index"], Said("", [], [], None)), choice.get("delta", {})
            for call in delta.get("tool_calls", []):
                if "name" in call["function"]:
                    said.calls.append([call["function"]["name"], ""])
                said.calls[-1][1] += call["function"]["arguments"]
            choices[choice["index"]] = said._replace(
                text=said.text + (delta.get("content") or choice.get("text") or ""),
                token_ids=said.token_ids + choice.get("token_ids", []),
                finish_reason=choice["finish_reason"] or said.finish_reason,
            )
    return Outcome([choices[i] for i in sorted(choices)], usage["prompt_tokens"], usage["completion_tokens"])


def together(server, bodies):
    """The outcomes of requests that are sent at the same time."""
    with ThreadPoolExecutor(len(bodies)) as pool:
        return [outcome_of(document) for document in pool.map(server.answer, bodies)]


def disturbed(server, bodies, disturb, times=1):
    """The outcomes of streams, with `disturb()` called each time that they have got a little further.

    The streams must be long enough to outlast that; it is checked that a request was replayed each time.
    """
    num_events, lock = [0] * len(bodies), threading.Lock()

    def read(index):
        for event in server.stream(bodies[index]):
            with lock:
                num_events[index] += 1
            yield event

    with ThreadPoolExecutor(len(bodies)) as pool:
        outcomes = [pool.submit(outcome_of_events, read(index)) for index in range(len(bodies))]

        def have_passed(marks):
            return all(
                n > mark + 2 or each.done() for n, mark, each in zip(num_events, marks, outcomes, strict=True)
            )

        for _ in range(times):
            marks, resumed = list(num_events), server.status["totals"]["resumed"]
            wait_for(lambda marks=marks: have_passed(marks), "the streams to go on")
            disturb()
            wait_for(
                lambda resumed=resumed: (
                    server.status["totals"]["resumed"] > resumed or all(o.done() for o in outcomes)
                )
            )
            assert server.status["totals"]["resumed"] > resumed, (
                "the streams ended before they were disturbed"
            )
        return [each.result() for each in outcomes]
