"""Streams go on, token for token, after faults that really break the CUDA context or hang a kernel."""

import pytest

from support.card import EXACT_FLAGS, IS_REHEARSAL, SHARING_FLAGS, serving
from support.checkpoints import checkpoint
from support.replies import chat, disturbed, outcome_of

pytestmark = pytest.mark.gpu

# Long enough that the streams are still running when the fault comes.
FIELDS = {"max_tokens": 400 if IS_REHEARSAL else 3000, "ignore_eos": True, "return_token_ids": True}
SAMPLINGS = [{}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}]
STREAMS = [chat("Why do boats float?", seed=seed, **FIELDS, **each) for seed, each in enumerate(SAMPLINGS)]


@pytest.fixture(scope="module")
def server(cuda):
    with serving(checkpoint("llama"), *SHARING_FLAGS, *EXACT_FLAGS, "--enable-fault-injection") as server:
        yield server
        print("The server's log:\n", *server.lines[-300:])


@pytest.fixture(scope="module")
def undisturbed(server):
    return [outcome_of(server.answer(body)) for body in STREAMS]


@pytest.mark.parametrize("kind", ["illegal_address", "device_assert", "hang"])
def test_streams_outlive_a_real_fault(server, undisturbed, kind):
    device, restarts = server.status["engines"][0]["device"], server.restarts
    assert disturbed(server, STREAMS, lambda: server.inject(kind)) == undisturbed
    assert server.metric("selfright_engine_faults_total", kind=kind) == server.restarts - restarts >= 1
    assert server.status["engines"][0]["device"] == device


@pytest.mark.parametrize(("kind", "num_damaged"), [("illegal_address", 0), ("scribble", 1)])
def test_a_long_prompt_comes_back_from_the_kept_pages(server, kind, num_damaged):
    def counts():
        return [server.metric(f"selfright_{name}_pages_total") for name in ("adopted", "damaged")]

    body = chat("The lifeboat left the harbour at dawn. " * 120, seed=0, **FIELDS)
    expected, before = outcome_of(server.answer(body)), counts()
    assert disturbed(server, [body], lambda: server.inject(kind)) == [expected]
    adopted, damaged = (now - then for now, then in zip(counts(), before, strict=True))
    assert (adopted >= 2, damaged) == (True, num_damaged)


def test_a_standby_takes_over_the_card(undisturbed):
    flags = [*SHARING_FLAGS, *EXACT_FLAGS, "--enable-fault-injection", "--standby"]
    with serving(checkpoint("llama"), *flags) as server:
        standby = server.standby_pids()
        server.inject("illegal_address")
        assert outcome_of(server.answer(STREAMS[0])) == undisturbed[0]
        assert server.engine_pids() == standby
