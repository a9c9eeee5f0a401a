"""The OpenAPI document and the API's manual are true to the code."""

import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from selfright.contract.errors import HTTP_STATUS, Code
from selfright.guards.apis.openai import ChatRequest, CompletionRequest
from support.replies import chat, text_part

DOCS = Path(__file__).parents[2] / "docs"
TOOL = {"type": "function", "function": {"name": "f"}}


def test_the_manual_lists_every_error_code_with_its_status():
    rows = re.findall(r"^\| (\d{3}) \| `(\w+)` \|", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted((str(HTTP_STATUS[code]), code.value) for code in Code)


def test_the_manual_names_every_field():
    text = (DOCS / "api.md").read_text() + (DOCS / "structured-output.md").read_text()
    fields = ChatRequest.model_fields | CompletionRequest.model_fields
    assert [name for name in fields if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize(
    ("route", "body", "is_served"),
    [
        ("/v1/chat/completions", chat("Hi", stop="a", max_tokens=1), True),
        ("/v1/chat/completions", chat([text_part("Hi")], tools=[TOOL], tool_choice=TOOL, max_tokens=1), True),
        ("/v1/chat/completions", chat("Hi", top_p=2), False),
        ("/v1/chat/completions", chat("Hi", n=512), False),
        ("/v1/chat/completions", chat("Hi", stop=["a"] * 65), False),
        ("/v1/chat/completions", chat(5), False),
        ("/v1/completions", {"prompt": [5, 6], "stop": ["a"]}, True),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 21}, False),
        ("/v1/completions", {}, False),
        ("/tokenize", chat("Hi"), True),
        ("/detokenize", {"tokens": "Hi"}, False),
    ],
)
def test_the_document_and_the_server_agree_on_a_body(llama, route, body, is_served):
    document = llama.get("/openapi.json").json()
    schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert Draft202012Validator(schema | {"components": document["components"]}).is_valid(body) == is_served
    assert llama.post(route, body).ok == is_served


def test_every_documented_page_is_there(llama):
    pages = [path for path, methods in llama.get("/openapi.json").json()["paths"].items() if "get" in methods]
    assert "/v1/models" in pages
    assert all(llama.get(page).ok for page in pages if "{id}" not in page)
