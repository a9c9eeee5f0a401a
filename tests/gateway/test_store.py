"""The store's bounds, and the evidence that one server leaves for the next."""

import asyncio
import time

import pytest

from selfright.contract.checks import NeedsItems
from selfright.contract.errors import Code, Refusal
from selfright.contract.faults import FaultKind
from selfright.contract.responses import Item
from selfright.contract.settings import Settings
from selfright.gateway.requests.admission import Admission
from selfright.gateway.store.responses import Batch, NewResponse, Resumption
from selfright.gateway.store.schema import Progress, StoredRequest
from selfright.gateway.store.store import Store
from selfright.supervisor.policy.isolation import Isolator

MIB = 2**20


def in_store(test, admission=None, **settings):
    async def run():
        store = Store(Settings(**settings), admission or Admission(lambda: 1))
        try:
            return await test(store)
        finally:
            await store.close()

    return asyncio.run(run())


async def add(store, name, num_bytes, *, age_s=0, is_finished=True):
    await store.responses.create(
        NewResponse(name, "", time.time() - age_s, b"{}", [Item(name, bytes(num_bytes))])
    )
    if is_finished:
        await store.responses.finish(name, b"{}", [])


async def stored_of(store, names):
    found = await asyncio.gather(*(store.responses.find(name, "") for name in names), return_exceptions=True)
    return "".join(name for name, each in zip(names, found, strict=True) if not isinstance(each, Refusal))


def test_the_oldest_finished_responses_make_room_and_a_refusal_costs_nobody_anything():
    admission = Admission(lambda: 1)

    async def test(store):
        for name in "abcde":
            await add(store, name, MIB // 4, is_finished=name != "a")
        assert await stored_of(store, "abcde") == "ade"
        assert 3 * MIB // 4 < admission.num_bytes <= MIB
        # These two share a commit.
        refused, served = await asyncio.gather(
            add(store, "f", MIB), add(store, "g", 10), return_exceptions=True
        )
        assert (refused.problem.code, served) == (Code.STORE_UNAVAILABLE, None)
        assert await stored_of(store, "abcdefg") == "adeg"

    in_store(test, admission, store_max_bytes=MIB)


def test_a_response_that_ran_long_is_not_the_first_to_go():
    async def test(store):
        for name in "abc":
            await add(store, name, MIB // 4, is_finished=name != "a")
        await store.responses.finish("a", b"{}", [])
        await add(store, "d", MIB // 4)
        assert await stored_of(store, "abcd") == "acd"
        assert await store.responses.read_items("", NeedsItems("a", {})) == {"a": [bytes(MIB // 4)]}

    in_store(test, store_max_bytes=MIB)


def test_tokens_that_give_no_event_do_not_store_the_heartbeat_again():
    heartbeat = bytes(MIB // 4)  # before the first item, it has the request's instructions and tools

    async def test(store):
        request = StoredRequest(b"{}", 0, {}, None, [1], None)
        resumption = Resumption("r", "f", request, Batch(0, 1, b"created\n\n", heartbeat))
        await store.responses.create(NewResponse("a", "", time.time(), b"{}", []), resumption)
        for token_id in range(8):
            batch = Batch(1, 1, b"", heartbeat)
            assert await store.responses.append("a", batch, Progress([token_id]), None, is_cleared=False)
        assert await store.responses.read_events("a", 1) == (batch, False)
        assert await store.responses.load("a") == (request, Progress(list(range(8))), 1)

    in_store(test, store_max_bytes=MIB)


def test_an_old_response_is_hidden_at_once_and_its_memory_is_given_back():
    admission = Admission(lambda: 1)

    async def test(store):
        await add(store, "a", MIB, age_s=1000)
        await add(store, "b", 10)
        assert await stored_of(store, "ab") == "b"
        assert admission.num_bytes > MIB
        await store.responses.expire()
        assert admission.num_bytes < MIB // 4
        assert await stored_of(store, "ab") == "b"

    in_store(test, admission, store_max_age=500)


def test_a_deleted_prompt_is_not_left_in_the_files(tmp_path):
    async def test(store):
        await store.responses.create(NewResponse("a", "", time.time(), b"{}", [Item("i", b"the secret")]))
        await store.responses.delete("a", "")
        with pytest.raises(Refusal):
            await store.responses.find("a", "")

    in_store(test, state_dir=str(tmp_path))
    assert not any(b"the secret" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_suspect_is_isolated_at_once_by_the_next_server_until_it_is_cleared(tmp_path):
    first, second = Isolator(), Isolator()
    first.add(1, "poison", 0)
    first.add(2, "harmless", 0)
    for _ in range(2):
        first.note_fault({1}, FaultKind.ABORT, 0, is_alone=True)

    async def load_then_clear(store):
        evidence = await store.evidence.load_new()
        await store.evidence.save([])
        return evidence

    in_store(lambda store: store.evidence.save(first.suspects(0)), state_dir=str(tmp_path))
    for record in in_store(load_then_clear, state_dir=str(tmp_path)):
        second.restore(record, 0)
    second.add(7, "poison", 0)
    second.add(8, "harmless", 0)
    assert (second.is_isolated(7), second.is_isolated(8)) == (True, False)
    assert second.health[7].history.num_solo_faults == 2
    assert in_store(load_then_clear, state_dir=str(tmp_path)) == []
