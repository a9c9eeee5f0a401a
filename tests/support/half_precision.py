"""Holds a server that computes in half precision to transformers' answers in float32."""

import pytest

from support import oracle
from support.pictures import image_part, picture
from support.replies import chat, text_part

MAX_TOKENS = 12
# Of a log-probability. The test checkpoints' logits have a spread of 3, so a real mistake is far larger.
TOLERANCES = {"float16": 0.1, "bfloat16": 0.5}


def bodies(*, has_images):
    contents = ["Why do boats float?", "A boat capsizes and comes back up. " * 30]
    if has_images:
        first, second = image_part(picture(300, 200)), image_part(picture(90, 260, seed=1))
        contents += [[first, text_part("What is it?")], [first, text_part("or"), second]]
    fields = {"temperature": 0, "max_tokens": MAX_TOKENS, "logprobs": True, "return_token_ids": True}
    return [chat(content, **fields) for content in contents]


def assert_close_to_transformers(model, body, reply, dtype):
    """The texts may part only where transformers' own choice was a near-tie."""
    answer, (choice,) = oracle.greedy(model, body["messages"], MAX_TOKENS), reply["choices"]
    assert len(choice["token_ids"]) == len(answer.output_ids)
    for index, token_id in enumerate(choice["token_ids"]):
        if token_id != answer.output_ids[index]:
            assert answer.margins[index] < TOLERANCES[dtype]
            return
        logprob = choice["logprobs"]["content"][index]["logprob"]
        assert logprob == pytest.approx(answer.logprobs[index], abs=TOLERANCES[dtype])
