"""The check that these tests put every reply through can fail."""

import pytest
from pydantic import ValidationError

from support.conformance import check
from support.replies import chat


@pytest.mark.parametrize("damage", [{"index": "0"}, {"finish_reason": None}, {"finish_reason": "eos"}])
@pytest.mark.parametrize("body", [chat("Hi", max_tokens=1), {"prompt": "Hi"}])
def test_a_damaged_reply_is_noticed(llama, body, damage):
    reply = llama.answer(body)
    with pytest.raises(ValidationError):
        check(reply | {"choices": [reply["choices"][0] | damage]})
