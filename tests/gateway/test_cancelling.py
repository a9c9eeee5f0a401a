"""A response that is cancelled from its events alone ends as its own encoder would end it."""

import copy

import pytest

from selfright.contract.responses import DeclaredTool
from selfright.gateway.apis.documents import encode
from selfright.gateway.apis.responses.cancelling import RestoredOutput
from selfright.gateway.apis.responses.ending import as_numbered_event
from selfright.gateway.apis.responses.items import (
    CustomCall,
    FunctionCall,
    Message,
    Thought,
    ThoughtAsSummary,
)


def numbered(events, start=0):
    return [
        as_numbered_event(f"response.{kind}", number, fields)
        for number, (kind, fields) in enumerate(events, start)
    ]


def test_a_response_without_tokens_has_no_output():
    response, output, events = RestoredOutput(numbered([("queued", {"response": {}})])).cancel({}, 1)
    assert (response, output, len(events)) == ({"status": "cancelled", "output": []}, [], 1)


@pytest.mark.parametrize("thought_type", [Thought, ThoughtAsSummary])
def test_every_kind_of_item_is_closed_with_what_it_had(thought_type):
    items = [
        thought_type("a", 0),
        Message("b", 1),
        CustomCall("c", 2, DeclaredTool("shell", is_custom=True)),
        FunctionCall("d", 3, DeclaredTool("tide", "sea")),
    ]
    events = []
    for index, item in enumerate(items):
        events += item.open()
        if not isinstance(item, CustomCall):  # whose input has no event until it is whole
            events += item.add("\n\ndata: é")
        if isinstance(item, Message):
            events += item.add_scored("!", bytearray(b'{"logprob":-0.1},{"logprob":-2.5},'))
        restored = RestoredOutput([b"", b"".join(numbered(events))])
        _, output, ending = restored.cancel({}, len(events))
        twin = copy.deepcopy(item)
        assert ending[:-1] == numbered(twin.close("incomplete"), len(events))
        assert [each.json for each in output] == [encode(each.as_json()) for each in (*items[:index], twin)]
        assert restored.num_reasoning_tokens == 1
        events += item.close("completed")
