"""A recurrent state, and layers that give back pages, through all that recomputes or reuses a sequence."""

import random

import numpy as np
import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.replies import chat, outcome_of, outcome_of_events, together
from support.server import Server
from support.streams import sampled

pytestmark = pytest.mark.native

PAGE = 32
PREFACE = "The lifeboat left the harbour at dawn, with seven hands aboard. " * 8


@pytest.fixture(scope="module", params=["qwen3_5_text", "gpt_oss"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(name):
    flags = "--dtype float32 --max-num-batched-tokens 80 --enable-fault-injection --generation-config vllm"
    with Server(checkpoint(name), *flags.split(), "--kv-cache-memory-bytes", "256KiB") as server:
        yield server


def test_a_prefix_hit_gives_the_answer_of_generate(server, name):
    def cached_tokens(prompt):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 40, "logprobs": 0, "return_token_ids": True}
        document, answer = server.answer(body), oracle.greedy_completion(checkpoint(name), prompt, 40)
        assert document["choices"][0]["token_ids"] == answer.output_ids
        assert document["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
            answer.logprobs, abs=2e-3
        )
        return document["usage"]["prompt_tokens_details"]["cached_tokens"]

    first = random.Random(0).choices(range(300, 400), k=4 * PAGE + 2)
    assert cached_tokens(first) == 0
    assert cached_tokens([*first, 301]) == 4 * PAGE
    reply = oracle.greedy_completion(checkpoint(name), first, 40).output_ids
    assert cached_tokens([*first, *reply, 302]) == 5 * PAGE
    # The first prompt to part from another there leaves a checkpoint for the next.
    assert cached_tokens([*first[: 3 * PAGE], 303, 304]) >= 2 * PAGE
    assert cached_tokens([*first[: 3 * PAGE], 305, 306]) == 3 * PAGE


@pytest.mark.parametrize("fault", ["oom", "nan", "scribble"])
def test_a_fault_after_the_layers_have_written_leaves_the_reply_unchanged(server, fault):
    body = sampled(1, max_tokens=8) | chat(f"{fault}. {PREFACE}")
    expected = outcome_of(server.answer(body | {"cache_salt": "undisturbed"}))
    num_damaged = server.metric("selfright_damaged_pages_total")
    server.post("/admin/faults", {"kind": fault, "phase": "decode"}).raise_for_status()
    assert outcome_of(server.answer(body)) == expected
    assert server.status["incidents"][-1]["kind"] == fault.replace("scribble", "segfault")
    assert server.metric("selfright_damaged_pages_total") - num_damaged == (fault == "scribble")


def test_after_a_kill_a_reply_goes_on_from_its_last_full_page(server):
    def counts():
        names = "recomputed_tokens", "adopted_pages", "damaged_pages"
        return np.array([server.metric(f"selfright_{each}_total") for each in names])

    body = sampled(2, max_tokens=300)
    expected, before = outcome_of(server.answer(body | {"cache_salt": "undisturbed"})), counts()
    stream = server.stream(body)
    events = [next(stream) for _ in range(2 * PAGE)]
    server.kill_engine()
    assert outcome_of_events([*events, *stream]) == expected
    recomputed, adopted, damaged = counts() - before
    assert (recomputed <= PAGE, adopted > 0, damaged) == (True, True, 0)


def test_preempted_replies_are_those_of_each_request_alone(server):
    bodies = [sampled(seed, max_tokens=100) for seed in range(8)]
    preemptions = server.metric("vllm:num_preemptions_total")
    outcomes = together(server, bodies)
    assert server.metric("vllm:num_preemptions_total") > preemptions
    for body, outcome in list(zip(bodies, outcomes, strict=True))[-2:]:
        assert outcome_of(server.answer(body | {"cache_salt": "alone"})) == outcome
