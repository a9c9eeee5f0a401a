"""Speculative decoding never changes the text."""

import shutil

import pytest
import transformers as hf

from support.checkpoints import checkpoint
from support.engines import IS_VLLM
from support.oracle import greedy_completion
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


@pytest.mark.native
def test_a_text_may_outgrow_the_drafts_table_of_positions(tmp_path):
    model = checkpoint("llama")
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)  # for the tokenizer
    vocab_size = hf.AutoConfig.from_pretrained(model).vocab_size
    config = hf.AutoConfig.for_model("gpt2", vocab_size=vocab_size, n_positions=64, n_embd=48, n_layer=1)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with Server(model, "--dtype", "float32", "--speculative-model", tmp_path) as server:
        for length in (60, 100):
            prompt = list(range(300, 300 + length))
            body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
            reply = server.post("/v1/completions", body)
            assert reply.status_code == 200, reply.text
            assert reply.json()["choices"][0]["token_ids"] == greedy_completion(model, prompt, 12).output_ids
        assert len(server.logged("engine ready")) == 1
