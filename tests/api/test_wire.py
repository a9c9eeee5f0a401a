"""Bodies as people really send them, and streams as clients need them."""

import gzip
import http.client
import json
import zlib
from urllib.parse import urlsplit

import pytest

from selfright.contract.bounds import MAX_BODY_BYTES
from selfright.guards.apis.openai import ChatRequest
from support import oracle
from support.replies import chat, outcome_of

BODY = chat("Café\nau lait", seed=1, max_tokens=6, top_k=20)
TEXT = json.dumps(BODY, ensure_ascii=False)
NULLS = dict.fromkeys([*ChatRequest.model_fields, "audio", "user"])
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        pytest.param(TEXT.encode(), {"Content-Type": "application/x-www-form-urlencoded"}, id="curl"),
        pytest.param(TEXT.encode("utf-8-sig"), {}, id="bom"),
        pytest.param(TEXT.encode("utf-16"), {}, id="utf-16"),
        pytest.param(TEXT.replace("\\n", "\n").encode(), {}, id="raw line break"),
        pytest.param(gzip.compress(TEXT.encode()), GZIP, id="gzip"),
        pytest.param(zlib.compress(TEXT.encode()), {"Content-Encoding": "deflate"}, id="deflate"),
        pytest.param(json.dumps(NULLS | BODY), {}, id="nulls"),
        pytest.param(json.dumps(BODY | {"top_k": 20.0, "max_tokens": 6.0}), {}, id="whole floats"),
    ],
)
def test_a_body_that_means_the_same(llama, data, headers):
    response = llama.post("/v1/chat/completions", data=data, headers=headers)
    assert outcome_of(response.json()) == outcome_of(llama.answer(BODY))


@pytest.mark.parametrize(
    ("data", "headers", "cause"),
    [
        (b"", {}, "empty"),
        (b"[]", {}, "JSON object"),
        (b'{"messages": [],}', {}, "line 1 column 17, where it has '}'"),
        pytest.param(b'{"seed": %b}' % (b"9" * 5000), {}, "too many digits", id="digits"),
        (TEXT.encode("cp1252"), {}, "not UTF-8"),
        (gzip.compress(b"{}", mtime=0), {}, "Content-Encoding: gzip"),
        (TEXT.encode(), GZIP, "Content-Encoding"),
        pytest.param(b"[" * 10**5, {}, "nested too deeply", id="deep"),
    ],
)
def test_a_body_that_cannot_be_read_gets_the_cause(llama, data, headers, cause):
    response = llama.post("/v1/chat/completions", data=data, headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(llama):
    connection = http.client.HTTPConnection(urlsplit(llama.url).netloc)
    connection.request("POST", "/v1/completions", headers={"Content-Length": MAX_BODY_BYTES + 1})
    with connection.getresponse() as response:
        assert response.status == 413
        assert str(MAX_BODY_BYTES) in json.load(response)["error"]["message"]
    connection.close()


def test_a_body_is_measured_after_it_is_unpacked(llama):
    response = llama.post("/v1/completions", data=gzip.compress(bytes(MAX_BODY_BYTES + 1), 1), headers=GZIP)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_stream_is_only_data_lines(llama):
    response = llama.generate(chat("Hi", guided_choice=["a\u2028b\x85c\rd"], stream=True))
    assert response.headers["Content-Type"] == "text/event-stream"
    *lines, last = filter(None, response.content.decode().splitlines())
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert last == "data: [DONE]"
    assert events[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["stop"]
    assert len({(event["id"], event["created"]) for event in events}) == 1
    assert not any("usage" in event for event in events)


def test_lines_stay_small_when_much_is_ready_at_once(llama):
    prompt = oracle.load_tokenizer(llama.folder).decode(range(256, 556)) * 2
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    content = llama.generate(body).content
    assert len(content) > 2 * 2**17
    assert max(map(len, content.splitlines())) < 2**16


def test_usage_in_every_chunk(llama):
    response = llama.generate(BODY | {"stream": True, "stream_options": {"continuous_usage_stats": True}})
    events = [json.loads(line[6:]) for line in response.content.splitlines() if line.startswith(b"data: {")]
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert (counts, counts[-1]) == (sorted(counts), 6)
