"""What the Messages encoder makes of a pause, and of odd arguments."""

from types import SimpleNamespace

import pytest

from selfright.contract.checks import ReplyOptions
from selfright.gateway.apis import messages
from selfright.gateway.replies.choice import Delta, Token

PING = [b'event: ping\ndata: {"type":"ping"}\n\n']


def test_a_pause_gets_a_ping_and_so_does_a_long_hidden_thought(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(messages, "time", clock)
    encoder = messages.MessageEncoder("id", "model", SimpleNamespace(readers=[None], options=ReplyOptions()))
    hidden = Delta(0, tokens=[Token(7, None, 0)])
    assert [encoder.events(Delta(0)), encoder.events(hidden)] == [PING, []]
    clock.monotonic = lambda: 6
    assert [encoder.events(hidden), encoder.events(hidden)] == [PING, []]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (r'{"path": "a", "text": "\ud83d!"}', {"path": "a", "text": "\ufffd!"}),
        ('{"path": "a", "text": "cu', {"path": "a"}),
        ("", {}),
    ],
)
def test_a_call_keeps_what_parses_of_its_arguments(arguments, expected):
    assert messages._input(arguments) == expected
