"""Speculative decoding never changes the text."""

import pytest

from support.checkpoints import checkpoint
from support.engines import IS_VLLM
from support.pictures import image_part, picture
from support.replies import chat, disturbed, outcome_of, text_part, together
from support.server import Server
from support.streams import sampled

MODEL = "idefics3" if IS_VLLM else "mllama"
SCHEMA = {"type": "array", "items": {"enum": ["port", "starboard"]}, "minItems": 12, "maxItems": 12}
FEW_TOKENS = list(range(300, 303))  # so that even a random model repeats itself, and its draft can agree
BODIES = [
    sampled(1, 120, temperature=0),
    sampled(2, 300, allowed_token_ids=FEW_TOKENS),
    sampled(3, 120, allowed_token_ids=FEW_TOKENS, n=2, frequency_penalty=0.3),
    sampled(4, 120, guided_json=SCHEMA, ignore_eos=False),
    sampled(5, 120, top_k=3) | chat([image_part(picture(200, 100)), text_part("Describe it.")]),
    sampled(6, 7, allowed_token_ids=FEW_TOKENS[:1]),
]


@pytest.fixture(scope="module")
def plain():
    with Server(checkpoint(MODEL), "--dtype", "float32") as server:
        return [outcome_of(server.answer(body)) for body in BODIES]


@pytest.mark.parametrize("guesser", ["ngram", pytest.param("itself", marks=pytest.mark.native)])
def test_the_text_equals_that_of_a_run_without_it(plain, guesser):
    """A random model's only good draft is the model itself, which as a draft is blind to images."""
    model = checkpoint(MODEL)
    flags = ["--speculative-model", model, "--num-speculative-tokens", 3]
    if guesser == "ngram":
        flags = ["--speculative-config", '{"method": "ngram", "prompt_lookup_max": 3}']
    with Server(model, "--dtype", "float32", *flags) as server:
        assert together(server, BODIES) == plain
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert 20 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total")
        assert disturbed(server, BODIES, server.kill_engine) == plain
        server.wait_until_idle()
