"""Real weights: SmolLM2-135M-Instruct and SmolVLM-256M-Instruct."""

import pytest

from support import oracle
from support.pictures import image_part, red_circle
from support.replies import chat, outcome_of, text_part, together
from support.server import SMOL_LM, SMOL_VLM, Server

MAX_TOKENS = 30
QUESTIONS = [
    "Why do boats float?",
    "Write a long poem about a keel.",
    "List five knots, and say what each is for.",
]
WHAT_COLOUR = [image_part(red_circle(), "low"), text_part("What colour is the circle?")]


@pytest.mark.parametrize(("model", "cache"), [(SMOL_LM, "8MiB"), (SMOL_VLM, "9MiB")])
def test_float32_equals_generate_alone_mixed_chunked_and_preempted(model, cache):
    contents = QUESTIONS + ([WHAT_COLOUR] if model == SMOL_VLM else [])
    bodies = [chat(each, temperature=0, max_tokens=MAX_TOKENS, return_token_ids=True) for each in contents]
    one_tile = {"do_image_splitting": False} if model == SMOL_VLM else {}
    expected = [oracle.greedy(model, body["messages"], MAX_TOKENS, **one_tile).output_ids for body in bodies]
    flags = ["--max-num-batched-tokens", 24, "--max-model-len", 128, "--kv-cache-memory-bytes", cache]
    with Server(model, "--dtype", "float32", "--no-enable-prefix-caching", *flags) as server:
        assert outcome_of(server.answer(bodies[-1])).choices[0].token_ids == expected[-1]
        assert [outcome.choices[0].token_ids for outcome in together(server, bodies * 2)] == expected * 2
        assert server.metric("vllm:num_preemptions_total") > 0
