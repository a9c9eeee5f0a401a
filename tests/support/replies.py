"""Request bodies, and replies reduced to what must be the same however they were delivered."""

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
    """The outcomes of streams, with `disturb()` called each time that they have got a little further."""
    # On a busy machine the streams can outrun the test, and a run that was not disturbed proves nothing.
    for _ in range(3):
        outcomes, num_hits = _race(server, bodies, disturb, times)
        if num_hits == times:
            return outcomes
    raise AssertionError("the streams ended before they were disturbed")


def _race(server, bodies, disturb, times):
    num_events = [0] * len(bodies)

    def read(index):
        for event in server.stream(bodies[index]):
            num_events[index] += 1
            yield event

    def hit(outcomes):
        marks, resumed = list(num_events), server.status["totals"]["resumed"]
        wait_for(lambda: all(num_events[i] > marks[i] + 2 or each.done() for i, each in enumerate(outcomes)))
        if all(each.done() for each in outcomes):
            return False
        disturb()
        wait_for(
            lambda: server.status["totals"]["resumed"] > resumed or all(each.done() for each in outcomes)
        )
        return server.status["totals"]["resumed"] > resumed

    with ThreadPoolExecutor(len(bodies)) as pool:
        outcomes = [pool.submit(outcome_of_events, read(index)) for index in range(len(bodies))]
        num_hits = sum(hit(outcomes) for _ in range(times))
        return [each.result() for each in outcomes], num_hits
