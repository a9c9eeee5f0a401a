import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from selfright.contract.bounds import MAX_BODY_BYTES, MAX_IMAGE_BYTES
from selfright.contract.errors import Code, Refusal
from selfright.guards.images.decoding import decode_base64, open_image

PARAM = "messages[0].content[1].image_url"
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]
WHITE = (255, 255, 255)


def noise(width=48, height=32):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(picture, format_name, **options):
    file = io.BytesIO()
    picture.save(file, format_name, **options)
    return file.getvalue()


def complaint(read, value):
    with pytest.raises(Refusal) as caught:
        read(value, PARAM)
    problem = caught.value.problem
    assert (problem.code, problem.param) == (Code.INVALID_IMAGE, PARAM)
    return problem.message


DATA = saved(noise(), "PNG") + b"\xfb"
TEXT = base64.b64encode(DATA).decode()
PASTED = {
    "bare": TEXT,
    "wrong label": f"data:image/jpeg;base64,{TEXT}",
    "capitals and parameters": f" DATA:image/png;charset=utf-8;BASE64, {TEXT}\n",
    "no base64 mark": f"data:image/png,{TEXT}",
    "doubled header": f"data:image/jpeg;base64,data:image/png;base64,{TEXT}",
    "wrapped": base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
    "unpadded": TEXT.rstrip("="),
    "overpadded": TEXT + "===",
    "url safe": base64.urlsafe_b64encode(DATA).decode(),
    "percent encoded": "data:image/png;base64," + quote(TEXT, safe=""),
    "bytes repr": f"data:image/png;base64,{base64.encodebytes(DATA)}",
    "escaped twice": '"' + TEXT.replace("/", "\\/") + '"',
    "bytes in the url": "data:image/png," + quote(DATA),
}


@pytest.mark.parametrize("style", PASTED)
def test_base64_as_people_paste_it(style):
    assert decode_base64(PASTED[style], PARAM) == DATA


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("photos/cat.png", "not base64"),
        ("data:image/png;base64,{image}", "not base64"),
        ("data:image/png;base64,AAA\ud800", "not base64"),
        (TEXT[:101], "cut off after 101"),
    ],
)
def test_text_that_is_not_base64(text, words):
    assert words in complaint(decode_base64, text)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_ordinary_pictures_keep_their_pixels(format_name, mode):
    data = saved(noise().convert(mode), format_name)
    picture = open_image(data, PARAM)
    assert picture.mode == "RGB"
    assert np.array_equal(picture, Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "PA", "RGBA", "CMYK", "LAB"])
def test_every_mode_keeps_black_and_white(mode):
    drawn = Image.new("RGB", (2, 1))
    drawn.putpixel((1, 0), WHITE)
    data = saved(drawn.convert(mode), "TIFF")
    assert np.allclose(open_image(data, PARAM), drawn, atol=3)


@pytest.mark.parametrize(
    ("samples", "format_name"),
    [
        (np.array([[0, 32896, 65535]], "<u2"), "PNG"),
        (np.array([[0, 32896, 65535]], ">u2"), "TIFF"),
        (np.array([[0, 128, 255]], np.int32), "TIFF"),
        (np.array([[-1000, 4, 1000]], np.int32), "TIFF"),
        (np.array([[np.nan, 0.502, 1]], np.float32), "TIFF"),
    ],
)
def test_deep_gray_is_scaled_not_clipped(samples, format_name):
    picture = open_image(saved(Image.fromarray(samples), format_name), PARAM)
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("mode", "format_name", "options"),
    [
        ("RGBA", "PNG", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("LA", "PNG", {}),
        ("P", "GIF", {"transparency": 0}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        ("I;16", "PNG", {"transparency": 0}),
    ],
)
def test_transparent_black_shows_the_white_page(mode, format_name, options):
    data = saved(Image.new(mode, (2, 2)), format_name, **options)
    assert open_image(data, PARAM).getpixel((0, 0)) == WHITE


def test_half_transparency_is_blended():
    data = saved(Image.new("RGBA", (1, 1), (255, 0, 0, 128)), "PNG")
    assert open_image(data, PARAM).getpixel((0, 0)) == (255, 127, 127)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_sideways_photo_is_turned_once(format_name):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.open(io.BytesIO(saved(noise(), format_name))).convert("RGB")
    picture = open_image(saved(noise(), format_name, exif=exif), PARAM)
    assert np.array_equal(picture, np.rot90(stored, -1))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_agrees_with_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(), "PNG", exif=exif)
    assert np.array_equal(open_image(data, PARAM), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08"])
def test_broken_metadata_is_ignored(exif):
    assert np.array_equal(open_image(saved(noise(), "PNG", exif=exif), PARAM), noise())
    inks = saved(noise().convert("CMYK"), "JPEG", icc_profile=b"nonsense")
    assert open_image(inks, PARAM).size == (48, 32)


def test_an_animation_gives_its_first_frame():
    first, second = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    data = saved(first, "GIF", save_all=True, append_images=[second])
    assert open_image(data, PARAM).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("size", [(1, 1), (260, 20), (1, 30000), (8064, 6048)])
def test_tiny_thin_and_48_megapixel_pictures_pass(size):
    assert open_image(saved(Image.new("L", size), "JPEG"), PARAM).size == size


@pytest.mark.parametrize("format_name", FORMATS)
def test_half_a_file_is_called_cut_off(format_name):
    data = saved(noise(), format_name)
    message = complaint(open_image, data[: len(data) // 2])
    assert "cut off" in message
    assert f"is a {format_name}".lower() in message.lower()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypisom", "video"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"\n<!DOCTYPE html><svg></svg>", "HTML"),
        (TEXT.encode()[:40], "not twice"),
        (saved(noise(), "PCX")[:200], "unknown format"),
    ],
)
def test_other_files_are_named(data, words):
    assert words in complaint(open_image, data)


@pytest.mark.parametrize(("side", "words"), [(12000, "12000x12000 pixels"), (100000, "pixels")])
def test_too_many_pixels_are_refused_from_the_header(side, words):
    data = bytearray(saved(noise(), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert f"{words}, and the limit is" in complaint(open_image, bytes(data))


def test_too_many_bytes():
    limit = f"the limit is {MAX_IMAGE_BYTES:,}"
    assert limit in complaint(open_image, bytes(MAX_IMAGE_BYTES + 1))
    text = "AAAA" * (MAX_IMAGE_BYTES // 3 + 1)
    assert limit in complaint(decode_base64, text)
    assert len(text) < MAX_BODY_BYTES, "the largest image must fit in a request"


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 300), st.integers(0, 255), max_size=4))
def test_damage_gives_a_picture_or_a_refusal(format_name, damage):
    data = bytearray(saved(noise(16, 16), format_name))
    for position, value in damage.items():
        data[position % len(data)] = value
    try:
        picture = open_image(bytes(data), PARAM)
    except Refusal:
        return
    assert picture.mode == "RGB"
