"""The memory bound, with a real socket where a caller matters."""

import asyncio
import json
from contextlib import ExitStack, asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from selfright.contract.bounds import score_bytes
from selfright.contract.checks import Checked
from selfright.contract.errors import Code, Refusal
from selfright.contract.jobs import Job, Output, Sampling, Score
from selfright.gateway.apis.openai import OPENAI
from selfright.gateway.http import uploads
from selfright.gateway.http.responses import deliver_in_pieces, error_response
from selfright.gateway.pacing import LoopPacer
from selfright.gateway.requests import admission as admission_module
from selfright.gateway.requests.admission import Admission
from selfright.gateway.requests.sizes import OutputMeter, size_of_jobs
from selfright.supervisor.scores import PackedScores

MIB = 2**20
SCORE = Score(-1.5, [(100_000 + rival, -2.25) for rival in range(20)])


def code_of(action, *arguments):
    with pytest.raises(Refusal) as raised:
        action(*arguments)
    return raised.value.problem.code


def test_large_requests_leave_room_for_small_ones_and_those_for_replies_under_way():
    admission = Admission(lambda: 1)
    with ExitStack() as stack:

        def admit(num_bytes):
            reservation = stack.enter_context(admission.enter())
            reservation.hold("jobs", num_bytes)
            return reservation

        assert code_of(admit, 1800 * MIB) == Code.REQUEST_TOO_LARGE
        running = admit(1790 * MIB)
        assert code_of(admit, 9 * MIB) == Code.OVERLOADED
        for _ in range(18):
            admit(7 * MIB)
        assert code_of(admit, 7 * MIB) == Code.OVERLOADED
        running.hold("output", MIB)
    assert admission.num_bytes == 0


def test_what_choices_share_is_counted_once():
    sampling, prompt_ids = Sampling(logit_bias=dict.fromkeys(range(128_000), 1.0)), list(range(10_000))

    def size(n):
        jobs = [Job(prompt_ids=prompt_ids, seed=0, max_tokens=1, sampling=sampling) for _ in range(n)]
        return size_of_jobs(Checked(jobs, {}, ""))

    assert 10 * MIB < size(1) < size(128) < 1.1 * size(1)


def test_a_thousand_chats_that_may_fill_a_long_context_are_let_in():
    admission = Admission(lambda: 1000)
    with ExitStack() as stack:
        for _ in range(1000):
            OutputMeter(
                stack.enter_context(admission.enter()), [Job(prompt_ids=[1], seed=0, max_tokens=2**20)]
            )
        assert admission.num_bytes < admission.max_bytes / 4


def test_a_reply_is_stopped_before_it_outgrows_the_bound():
    admission, scores = Admission(lambda: 1, 8 * MIB), PackedScores()
    output = Output(0, 0, token_ids=[1] * 100, scores=[SCORE] * 100)

    def grow(meter, scores):
        for _ in range(1000):
            meter.add_output(output)
            scores += output.scores

    with admission.enter() as reservation:
        meter = OutputMeter(reservation, [Job(prompt_ids=[1], seed=0, max_tokens=2**20, num_top_logprobs=20)])
        assert code_of(grow, meter, scores) == Code.REQUEST_TOO_LARGE
    assert scores[len(scores) - 1] == SCORE
    assert 4 * MIB < len(scores._data) < len(scores) * score_bytes(20) < 8 * MIB


@asynccontextmanager
async def caller_of(admission, handle, sent):
    """The reading end of a connection on which `sent` has gone to a handler that has a reservation."""

    async def handler(request):
        try:
            with admission.enter() as reservation:
                return await handle(request, reservation)
        except Refusal as refusal:
            return error_response(refusal.problem, OPENAI)

    async with RawTestServer(handler, host="127.0.0.1") as server, asyncio.timeout(60):
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(sent)
        try:
            yield reader, writer
        finally:
            writer.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def take_upload(request, reservation):
    return web.Response(body=await uploads.read_body(request, reservation))


UPLOAD = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n"


def test_an_upload_that_trickles_times_out_however_fast_it_began(monkeypatch):
    monkeypatch.setattr(uploads, "_STALL_TIMEOUT_S", 0.3)

    async def run():
        async with caller_of(Admission(lambda: 1), take_upload, UPLOAD + bytes(MIB)) as (reader, writer):
            answer = asyncio.create_task(reader.readuntil(b"}}"))
            while not (await asyncio.wait([answer], timeout=0.05))[0]:
                writer.write(b" ")
            assert b"stalled" in answer.result()

    asyncio.run(run())


def test_a_stalled_upload_gives_up_its_memory_to_a_prompt_caller(monkeypatch):
    async def run():
        admission = Admission(lambda: 1, 4 * MIB)
        async with caller_of(admission, take_upload, UPLOAD + bytes(MIB)) as (reader, _):
            await until(lambda: admission.num_bytes > 2 * MIB)
            with admission.enter() as reservation:
                monkeypatch.setattr(admission_module, "_EVICTABLE_AFTER_S", 600)
                assert code_of(reservation.hold, "body", 2 * MIB) == Code.OVERLOADED
                monkeypatch.setattr(admission_module, "_EVICTABLE_AFTER_S", 0)
                reservation.hold("body", 2 * MIB)
            assert b"429" in await reader.readline()
        assert admission.num_bytes == 0

    asyncio.run(run())


def test_an_unread_reply_is_encoded_no_further_and_gives_way(monkeypatch):
    monkeypatch.setattr(admission_module, "_EVICTABLE_AFTER_S", 0)
    items = ("x" * 1000 for _ in range(1_000_000))

    async def answer(request, reservation):
        reservation.hold("reserve", 2 * MIB)
        return await deliver_in_pieces(request, reservation, {"items": items}, LoopPacer())

    async def run():
        admission = Admission(lambda: 1, 4 * MIB)
        async with caller_of(admission, answer, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"):
            await until(lambda: admission.waiting_since)
            with admission.enter() as reservation:
                reservation.hold("body", 2 * MIB)
            await admission.is_empty.wait()
        assert next(items)

    asyncio.run(run())


def test_a_reply_in_pieces_is_one_document():
    def document(kind):
        rows = kind({"n": n, "é": {"in": kind(m for m in range(n % 3))}, "none": {}} for n in range(9000))
        return {"rows": rows, "last": None}

    async def answer(request, reservation):
        return await deliver_in_pieces(request, reservation, document(iter), LoopPacer())

    async def run():
        async with caller_of(Admission(lambda: 1), answer, b"GET / HTTP/1.0\r\n\r\n") as (reader, _):
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        assert b"Content-Length" not in head
        assert json.loads(body) == document(list)

    asyncio.run(run())
