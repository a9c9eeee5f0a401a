"""A --state-dir of each version opens whole. A server wrote the file beside this, and was then killed."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from selfright.contract.checks import NeedsItems
from selfright.contract.faults import FaultKind
from selfright.contract.settings import Settings
from selfright.gateway.requests.admission import Admission
from selfright.gateway.store.store import Store
from selfright.guards.apis.responses.request import parse
from selfright.supervisor.evidence import Quarantined, Suspected


def test_a_store_of_version_1_opens_whole(tmp_path, monkeypatch):
    file = shutil.copy(Path(__file__).with_name("store-v1.sqlite"), tmp_path / "store.sqlite")
    with closing(sqlite3.connect(file)) as raw:
        assert raw.execute("PRAGMA user_version").fetchone() == (1,)
        rows = raw.execute("SELECT id, owner, created_at, body FROM responses ORDER BY created_at").fetchall()
        batches = raw.execute("SELECT response_id, events FROM batches ORDER BY rowid").fetchall()
    monkeypatch.setattr(time, "time", lambda: rows[-1][2] + 1)
    (plain_id, owner, *_), (finished_id, *_), (unfinished_id, *_) = rows

    async def read(store):
        responses = store.responses
        for response_id, _, _, body in rows:
            assert (await responses.find(response_id, owner)).body == body
        for response_id in (finished_id, unfinished_id):
            page, is_last = await responses.read_events(response_id, 0)
            assert page.events == b"".join(events for each, events in batches if each == response_id)
            assert is_last == (response_id == finished_id)
        items = (await responses.read_items(owner, NeedsItems(plain_id, {})))[plain_id]
        assert [json.loads(item)["role"] for item in items] == ["user", "assistant"]

        assert [row.id for row in await responses.unfinished()] == [unfinished_id]
        request, progress, num_events = await responses.load(unfinished_id)
        chat = parse(json.loads(request.body)).translate(request.items).request
        assert [message.role for message in chat.messages] == ["user", "assistant", "user"]
        assert len(progress.token_ids) == len(progress.scores) > 0
        assert (num_events, bool(request.prompt_ids), bool(progress.checksum)) == (page.stop, True, True)

        evidence = {type(each): each for each in await store.evidence.load_new()}
        assert evidence[Quarantined].kind == FaultKind.NAN
        assert evidence[Suspected].num_faults == 1

    async def run():
        store = Store(Settings(state_dir=str(tmp_path)), Admission(lambda: 1))
        try:
            await read(store)
        finally:
            await store.close()

    asyncio.run(run())
