"""A reply's life with no connection. The test plays the engine, by writing tokens into the journal."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from selfright.contract.checks import Checked, ReplyOptions
from selfright.contract.jobs import Job
from selfright.contract.model import Vocabulary
from selfright.gateway.replies.reply import submit
from selfright.gateway.requests.admission import Admission

VOCABULARY = Vocabulary([bytes([byte]) for byte in range(256)], frozenset(), (), 256, 256)


class Journal:
    """The supervisor as a reply sees it, for one request with one choice."""

    def submit(self, request_id, checked, on_end, on_output):
        self.job = SimpleNamespace(job=checked.jobs[0], finish_reason=None, scores=[], num_cached_tokens=0)
        self.news, self.end, self.stop_job = asyncio.Event(), lambda _: self.news.set(), lambda _: None
        return SimpleNamespace(jobs=[self.job], news=self.news, problem=None, has_started=True, timeline=None)

    def write(self, text):
        self.job.job.output_ids += text.encode()
        self.news.set()


def submitted(**options):
    """A reply whose handler has already left."""
    service = SimpleNamespace(
        admission=Admission(lambda: 1),
        supervisor=Journal(),
        card=SimpleNamespace(vocabulary=VOCABULARY),
        metrics=Mock(),
    )
    checked = Checked([Job(prompt_ids=[1], seed=0, max_tokens=100)], {}, "", ReplyOptions(**options))
    with service.admission.enter() as reservation:
        return service, submit(service, "id", checked, reservation, 0)


def text_of(deltas):
    return "".join(piece.text for delta in deltas for piece in delta.pieces)


async def rest_of(reply, cursor):
    return text_of([delta async for deltas in reply.read(cursor, None) for delta in deltas])


def test_a_reply_keeps_its_memory_until_it_is_closed():
    service, reply = submitted()
    held = service.admission.num_bytes
    assert held > 0
    assert not service.admission.is_empty.is_set()
    with reply.open_cursor(), reply.open_cursor():
        assert service.admission.num_bytes > held
    assert service.admission.num_bytes == held
    reply.close()
    assert service.admission.num_bytes == 0
    assert service.admission.is_empty.is_set()


def test_a_cursor_goes_on_where_it_stopped_and_a_new_one_counts_no_token_twice():
    async def run():
        service, reply = submitted(stop=("!",))
        with reply.open_cursor() as cursor:
            service.supervisor.write("one ")
            reading = reply.read(cursor, None)
            assert text_of(await anext(reading)) == "one "
            await reading.aclose()
            service.supervisor.write("two! three")
            assert await rest_of(reply, cursor) == "two"
        with reply.open_cursor() as cursor:
            assert await rest_of(reply, cursor) == "one two"
            assert cursor.num_completion_tokens == reply.num_completion_tokens == 8
        assert sum(call.args[0] for call in service.metrics.generation_tokens.inc.mock_calls) == 8
        service.metrics.note_finish.assert_called_once_with("stop")

    asyncio.run(run())


def test_cancelling_ends_every_reader_with_the_text_so_far():
    async def run():
        service, reply = submitted()
        with reply.open_cursor() as first, reply.open_cursor() as second:
            readers = asyncio.gather(rest_of(reply, first), rest_of(reply, second))
            await asyncio.sleep(0)
            service.supervisor.write("so far")
            reply.cancel()
            assert await readers == ["so far", "so far"]

    asyncio.run(run())
