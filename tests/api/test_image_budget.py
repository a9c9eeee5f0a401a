"""A photo that costs more tokens than one step holds."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.conformance import ConformingServer
from support.pictures import data_url, image_part, picture
from support.replies import chat, text_part


@pytest.fixture(scope="module")
def photo():
    return chat([image_part(picture(2560, 1669)), text_part("What is it?")], max_tokens=8, temperature=0)


@pytest.fixture(scope="module")
def unchunked():
    flags = ["--max-num-batched-tokens", 2048, "--no-enable-chunked-prefill", "--max-model-len", 4096]
    with ConformingServer(checkpoint("llava_next"), *flags) as server:
        yield server


def ask_about_a_small_image(server):
    """A gray PNG that claims to be a JPEG, over HTTP/1.0."""
    url = data_url(picture(150, 200).convert("L"), label="image/jpeg")
    sampling = {"temperature": 0.2, "top_p": 0.1, "top_k": 20, "frequency_penalty": 0.2, "max_tokens": 8}
    body = json.dumps(chat([{"type": "image_url", "image_url": {"url": url}}], **sampling)).encode()
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as sock:
        sock.sendall(
            b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        with http.client.HTTPResponse(sock) as response:
            response.begin()
            assert response.status == 200
            return json.load(response)["choices"]


def test_with_chunked_prefill_it_is_answered_as_if_there_were_no_budget(llava_next, photo):
    before, restarts = ask_about_a_small_image(llava_next), llava_next.restarts
    (choice,) = llava_next.answer(photo | {"return_token_ids": True})["choices"]
    image_id = oracle.load_tokenizer(llava_next.folder).convert_tokens_to_ids("<image>")
    assert choice["prompt_token_ids"].count(image_id) == 2144
    assert choice["token_ids"] == oracle.greedy(llava_next.folder, photo["messages"], 8).output_ids
    assert (ask_about_a_small_image(llava_next), llava_next.restarts) == (before, restarts)


def test_without_it_the_start_warns(unchunked):
    records = [json.loads(line) for line in unchunked.lines if line.startswith("{")]
    warnings = [record["event"] for record in records if record["level"] == "warning"]
    assert any("2928" in warning and "2048" in warning for warning in warnings), warnings


def test_without_it_the_photo_is_refused_and_small_images_still_work(unchunked, photo):
    before = ask_about_a_small_image(unchunked)
    error = unchunked.refusal(photo)
    assert (error["code"], error["param"]) == (
        "image_exceeds_batch_budget",
        "messages[0].content[0].image_url",
    )
    assert all(word in error["message"] for word in ("2144", "2048", "--max-num-batched-tokens"))
    assert ask_about_a_small_image(unchunked) == before


def test_without_it_a_whole_prompt_must_fit_one_step(unchunked):
    unchunked.answer({"prompt": [5] * 2048, "max_tokens": 1})
    assert "2048" in unchunked.refusal({"prompt": [5] * 2049})["message"]
    two = chat([image_part(picture(150, 200, seed)) for seed in range(2)])
    assert unchunked.refusal(two)["code"] == "image_exceeds_batch_budget"


def test_low_detail_is_cheaper(unchunked):
    def cost(detail):
        body = chat([image_part(picture(900, 900), detail)])
        return unchunked.answer(body | {"max_tokens": 1})["usage"]["prompt_tokens"]

    assert cost("low") < 2048
    assert "2928" in unchunked.refusal(chat([image_part(picture(900, 900), "high")]))["message"]
