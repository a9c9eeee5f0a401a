"""What follows from an API's record, shown with one whose errors and key header are not OpenAI's."""

import asyncio
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import Counter
from pydantic import BaseModel

from selfright.contract.settings import Settings
from selfright.gateway.apis import APIS
from selfright.gateway.apis.api import Api
from selfright.gateway.http import middleware
from selfright.guards.apis.openai import DetokenizeRequest
from selfright.guards.apis.openapi import describe_apis
from selfright.guards.apis.spec import Dialect, KeyHeader


class Note(BaseModel):
    ids: list[int]


class Failure(BaseModel):
    why: str


NOTES = Api(
    name="notes",
    path="/notes",
    summary="The text of a note",
    bodies=(Note,),
    parse=lambda document: DetokenizeRequest(tokens=document["ids"]),
    dialect=Dialect(Failure, lambda problem: Failure(why=problem.message), (KeyHeader("x-api-key"),)),
)


def test_names_and_paths_are_unique():
    assert len({api.name for api in APIS}) == len({api.path for api in APIS}) == len(APIS)


def test_the_openapi_document_has_its_body_error_and_key():
    document = describe_apis([*APIS, NOTES], 20)
    operation = document["paths"]["/notes"]["post"]

    def schemas(part):
        return part["content"]["application/json"]["schema"]["anyOf"]

    assert schemas(operation["requestBody"]) == [{"$ref": "#/components/schemas/Note"}]
    assert schemas(operation["responses"]["401"]) == [{"$ref": "#/components/schemas/Failure"}]
    assert operation["security"] == [{"x-api-key": []}, {}]
    assert document["components"]["securitySchemes"]["x-api-key"]["in"] == "header"
    assert {"x-api-key": []} in document["paths"]["/v1/models"]["get"]["security"]
    assert "security" not in document["paths"]["/v1/completions"]["post"]


def test_its_path_takes_its_key_header_and_gives_its_error(monkeypatch):
    monkeypatch.setitem(middleware._DIALECTS, NOTES.path, NOTES.dialect)
    metrics = SimpleNamespace(rejections=defaultdict(lambda: Counter("rejections", "", registry=None)))
    service = SimpleNamespace(settings=Settings(api_key=("secret",)), metrics=metrics)

    async def answer(request):
        return web.json_response({})

    async def run():
        app = web.Application(middlewares=[middleware.Middleware(service, ()).handle])
        app.add_routes([web.post("/notes", answer), web.post("/tokenize", answer)])
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            assert (await client.post("/notes", headers={"x-api-key": "secret"})).status == 200
            assert (await client.post("/tokenize", headers={"x-api-key": "secret"})).status == 401
            refused = await client.post("/notes", headers={"x-api-key": "wrong"})
            assert refused.status == 401
            assert "x-api-key: KEY" in (await refused.json())["why"]

    asyncio.run(run())


def test_the_table_is_light_enough_for_both_the_gateway_and_the_guard_workers():
    code = "import sys, selfright.gateway.apis; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "llguidance", "jsonschema", "aiohttp"}.intersection(modules)
