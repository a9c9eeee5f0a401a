"""The log names requests, and never quotes a prompt or a key."""

import json
import uuid

from support.replies import chat
from support.server import wait_for

PRIVATE = "my-private-words"


def logged_after_all_else(server):
    """The record of a request sent now, by which time every earlier one is in the log."""
    request_id = uuid.uuid4().hex
    server.generate(chat("Hi", max_tokens=2, ignore_eos=True), headers={"X-Request-Id": request_id})
    return wait_for(lambda: [r for r in server.logged("request finished") if r["request_id"] == request_id])[
        0
    ]


def test_nothing_private_is_logged_or_shown(mistral):
    for body in (
        chat(PRIVATE, max_tokens=2, stop=PRIVATE),
        chat(PRIVATE, top_k=PRIVATE),
        chat("Hi", max_tokens=2, **{PRIVATE: 1}),
        chat(PRIVATE, guided_json={"type": PRIVATE}),
        chat(PRIVATE, guided_regex=f"({PRIVATE}"),
        chat(PRIVATE, guided_choice=[PRIVATE], stop="words"),
        {"messages": chat(PRIVATE)["messages"] * 2},
    ):
        mistral.generate(body)
    mistral.post("/v1/completions", data=PRIVATE, headers={"Content-Encoding": "gzip"})
    mistral.get(f"/v1/models?key={PRIVATE}", headers={"Authorization": f"Bearer {PRIVATE}"})
    assert logged_after_all_else(mistral)["completion_tokens"] == 2
    shown = "".join(mistral.lines) + mistral.get("/status").text + mistral.get("/metrics").text
    assert PRIVATE not in shown
    assert mistral.key not in shown
    assert not any("exception" in json.loads(line) for line in mistral.lines)


def test_an_unknown_field_is_logged_once_and_a_bookkeeping_field_never(mistral):
    for _ in range(3):
        mistral.answer(chat("Hi", max_tokens=1, temprature=0, user="ann", metadata={"a": "b"}, store=True))
    logged_after_all_else(mistral)
    names = [record["field"] for record in mistral.logged("unknown field ignored")]
    assert names.count("temprature") == 1
    assert not {"user", "metadata", "store"} & set(names)
