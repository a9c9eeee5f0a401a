"""Images as people send them: data URLs, links and precomputed features."""

import base64
import contextlib
import functools
import http.server
import io
import struct
import threading
import zlib

import pytest
import safetensors.torch
import torch
from PIL import Image

from support import oracle
from support.pictures import image_part, picture
from support.replies import chat, outcome_of, text_part

PARAM = "messages[0].content[0].image_url"


def about(*parts, **fields):
    greedy = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
    return chat([*parts, text_part("What is it?")]) | greedy | fields


def said(server, *parts):
    return outcome_of(server.answer(about(*parts)))


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def inline(data):
    return link("data:image/jpeg;base64," + base64.b64encode(data).decode())


def saved(image, format):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def embeds(tensor):
    encoded = base64.b64encode(safetensors.torch.save({"image_embeds": tensor.contiguous()})).decode()
    return {"type": "image_embeds", "image_embeds": encoded}


@contextlib.contextmanager
def hosting(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{host.server_port}"
        finally:
            host.shutdown()


@pytest.mark.parametrize("model", ["mllama", "llava_next"])
@pytest.mark.parametrize("size", [(1, 1), (260, 20), (3, 3000)])
def test_tiny_and_thin_images(request, model, size):
    assert said(request.getfixturevalue(model), image_part(picture(*size))).completion_tokens == 8


def test_a_48_megapixel_photo(mllama):
    photo = picture(800, 600).resize((8000, 6000), Image.Resampling.NEAREST)
    assert said(mllama, inline(saved(photo, "JPEG"))).completion_tokens == 8


def test_a_jpeg_cut_in_half(mllama):
    data = saved(picture(300, 200), "JPEG")
    error = mllama.refusal(about(inline(data[: len(data) // 2])))
    assert (error["code"], error["param"]) == ("invalid_image", PARAM)
    assert "cut off" in error["message"]


def test_too_many_pixels_are_refused_from_the_header(mllama):
    """The file has the pixels of 8x8, so only a check that comes before decoding can name the size."""
    data = bytearray(saved(picture(8, 8), "PNG"))
    data[16:24] = struct.pack(">II", 12000, 12000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    error = mllama.refusal(about(inline(data)))
    assert all(word in error["message"] for word in ("12000x12000", "134,217,728"))


def test_too_many_images_are_refused_before_any_is_read(mllama):
    error = mllama.refusal(about(*[inline(b"not an image")] * 3))
    assert (error["code"], error["param"]) == ("too_many_images", "messages")
    assert all(word in error["message"] for word in ("3 images", "limit is 2", "--limit-mm-per-prompt"))


def test_images_count_against_the_context(llava_next):
    error = llava_next.refusal(about(*[image_part(picture(700, 700))] * 3, inline(b"never read")))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages[0].content[2].image_url")
    assert all(word in error["message"] for word in (str(3 * 2928), "8192"))


def test_an_image_from_a_refused_request_works_in_the_next_and_after_a_restart(mllama):
    part = image_part(picture(70, 50, seed=9))
    mllama.refusal(about(part, max_tokens=10**6))
    expected = oracle.greedy(mllama.folder, about(part)["messages"], 8).output_ids
    assert said(mllama, part).choices[0].token_ids == expected
    mllama.kill_engine()
    assert said(mllama, part).choices[0].token_ids == expected


def test_links_give_what_the_same_bytes_give_inline(mllama, tmp_path):
    images = [picture(90, 60, seed) for seed in range(2)]
    for name, image in zip("ab", images, strict=True):
        image.save(tmp_path / f"{name}.png")
    with hosting(tmp_path) as url:
        bare = {"type": "image_url", "image_url": f"{url}/b.png"}
        assert said(mllama, link(f"{url}/a.png"), bare) == said(mllama, *map(image_part, images))


def test_links_that_cannot_be_used(mllama, llava_next, tmp_path):
    picture(8, 8).save(tmp_path / "a.png")
    with hosting(tmp_path) as url:
        for server, address, reason in [
            (mllama, f"{url}/gone.png", "HTTP 404"),
            (mllama, f"{url}/", "an HTML page"),
            (mllama, (tmp_path / "a.png").as_uri(), "file: URLs are not read"),
            (mllama, f"{url}/a.png".replace("127.0.0.1", "localhost"), "--allowed-media-domains"),
            (llava_next, f"{url}/a.png", "not public"),
        ]:
            error = server.refusal(about(link(address)))
            assert (error["code"], error["param"]) == ("invalid_image", PARAM)
            assert reason in error["message"]


def test_precomputed_features_give_what_their_image_gives(llava_next):
    part = image_part(picture(150, 200))
    inputs = oracle.chat_inputs(llava_next.folder, about(part)["messages"])
    with torch.no_grad():
        model = oracle.load_model(llava_next.folder)
        (features,) = model.get_image_features(inputs["pixel_values"], inputs["image_sizes"]).pooler_output
    assert said(llava_next, embeds(features)) == said(llava_next, part)


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        (torch.ones(5, 63), "[rows, 64]"),
        (torch.full((5, 64), torch.nan), "NaN"),
        (torch.ones(5, 64, dtype=torch.int32), "dtype"),
    ],
)
def test_features_that_do_not_suit_the_model(llava_next, features, reason):
    error = llava_next.refusal(about(embeds(features)))
    assert (error["code"], error["param"]) == ("invalid_image", "messages[0].content[0].image_embeds")
    assert reason in error["message"]
