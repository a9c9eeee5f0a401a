"""Decodes an image to RGB as a viewer would show it: rotated by its EXIF tag, and on a white background."""

import binascii
import contextlib
import io
import re
import warnings
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ...contract.bounds import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from ...contract.errors import Code, Refusal, shown

# Pillow knows dozens of other formats. Their decoders see less scrutiny, and one of them runs Ghostscript.
_READABLE = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "AVIF": rb"....ftyp.{0,32}avi[fs]",
}
_CONVERT = "Convert it to JPEG or PNG"
_MISTAKEN_FOR_IMAGES = (
    (rb"....ftyp(hei|hev|mif1|msf1)", "a HEIC photo", _CONVERT),
    (rb"....ftyp|\x1a\x45\xdf\xa3", "a video", "Send its frames as JPEG or PNG"),
    (rb"%PDF", "a PDF document", "Render each page to JPEG or PNG"),
    (rb"(?i).*<(!doctype html|html)", "an HTML page", "Give the address of the image file itself"),
    (rb"(?i).*<svg", "an SVG drawing", "Render it to PNG"),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image", _CONVERT),
    (rb"data:|/9j/|iVBORw0KGg", "base64 text", "Encode the file once, not twice"),
)

# Some clients send the data: header twice, and Python's f"{b64encode(data)}" wraps the payload in b'...'.
_HEADERS = re.compile(r"""\s*(?:b?["'])?((?:data:[^,]{0,200},\s*){0,2})(?:b?["'])?""", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PADDING_AND_WRAPPING = b"=\"' \t\r\n"

_TURN_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow checks inner frames and tiles against this, and by default would refuse less than we do.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS


def decode_base64(text: str, param: str) -> bytes:
    """The bytes of a data URL or of bare base64: wrapped, unpadded, URL-safe, percent-encoded or quoted."""
    # Twice the limit leaves room for line breaks and escapes, and a longer text is refused before any copy.
    if len(text) > 2 * MAX_IMAGE_BYTES:
        raise _too_many_bytes(len(text) * 3 // 4, param)
    headers = _HEADERS.match(text)
    assert headers, "every part of the pattern is optional"
    payload = text[headers.end() :].encode(errors="replace")
    if b"%" in payload:
        payload = unquote_to_bytes(payload)
    digits = payload.replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\/", b"/")
    digits = digits.rstrip(_PADDING_AND_WRAPPING).translate(_FROM_URL_SAFE, delete=b" \t\r\n")
    _check_num_bytes(len(digits) * 3 // 4, param)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        if headers[1] and "base64" not in headers[1].lower():
            return payload  # such a URL holds its bytes directly
    if re.fullmatch(rb"[A-Za-z0-9+/]*", digits):
        raise _refusal(param, f"is base64 that is cut off after {len(digits):,} characters. Send all of it")
    raise _refusal(
        param,
        f"is not base64: {shown(text)}. Send the file's bytes as data:<type>;base64,<data>. "
        "Paths and file: URLs are not read",
    )


def open_image(
    data: bytes, param: str, before_decoding: Callable[[int], None] = lambda num_pixels: None
) -> Image.Image:
    """The first frame as RGB. The format comes from the bytes, since labels are often wrong."""
    _check_num_bytes(len(data), param)
    format_name = _identify(data, param)
    try:
        with warnings.catch_warnings(action="ignore"):  # odd metadata is not the operator's concern
            image: Image.Image = Image.open(io.BytesIO(data), formats=[format_name.upper()])
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise _too_many_pixels(f"{image.width}x{image.height}", param)
            before_decoding(image.width * image.height)
            image.load()
            rgb = _as_rgb(_upright(image))
    except Refusal:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels(f"over {2 * MAX_IMAGE_PIXELS:,}", param) from None
    except MemoryError:
        raise _refusal(param, f"is a {format_name} too large to decode in memory. Scale it down") from None
    except Exception as error:  # decoders report bad input with every type of exception there is
        state = "cut off" if "truncated" in str(error).lower() else "damaged or cut off"
        raise _refusal(
            param, f"is a {format_name} of {len(data):,} bytes that is {state}. Send the whole file"
        ) from error
    rgb.info = {}  # or a later step could apply the orientation a second time
    return rgb


def _identify(data: bytes, param: str) -> str:
    if not data:
        raise _refusal(param, "is empty. Send the bytes of an image file")
    head = data[:1024]
    for format_name, signature in _READABLE.items():
        if re.match(signature, head, re.DOTALL):
            return format_name
    formats = f"The formats read are {', '.join(_READABLE)}"
    for signature, kind, way_out in _MISTAKEN_FOR_IMAGES:
        if re.match(signature, head, re.DOTALL):
            raise _refusal(param, f"is {kind}. {formats}. {way_out}")
    raise _refusal(param, f"has an unknown format: it begins with {head[:12]!r}. {formats}. {_CONVERT}")


def _upright(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose also rewrites the metadata, and raises if an unrelated tag is broken.
    try:
        turn = _TURN_FOR_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # absent or broken EXIF, which viewers ignore too
        return image
    return image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _as_8_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # CMYK colours depend on the ICC profile. If that is broken, Pillow's plain conversion is used.
        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = managed or image
    if image.has_transparency_data:
        # Dropping alpha would show the colour that hides under it, often black on black.
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep gray, which Pillow's own conversion clips to white."""
    samples = np.asarray(image)
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, white = min(0.0, float(levels.min())), float(levels.max())
    if image.mode.startswith("I;16"):
        white = 65535
    elif black == 0:
        # 32-bit samples declare no range, so take the smallest usual one that holds them.
        white = next((usual for usual in (1, 255, 65535) if white <= usual), white)
    scale = 255 / (white - black or 1)
    levels *= scale
    levels += 0.5 - black * scale
    gray = Image.fromarray(levels.clip(0, 255, out=levels).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        gray.putalpha(Image.fromarray(samples != clear))
    return gray


def _check_num_bytes(num_bytes: int, param: str) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise _too_many_bytes(num_bytes, param)


def _too_many_bytes(num_bytes: int, param: str) -> Refusal:
    return _refusal(
        param, f"has {num_bytes:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}. Scale it down or compress it"
    )


def _too_many_pixels(size: str, param: str) -> Refusal:
    return _refusal(param, f"has {size} pixels, and the limit is {MAX_IMAGE_PIXELS:,}. Scale it down")


def _refusal(param: str, complaint: str) -> Refusal:
    return Refusal(Code.INVALID_IMAGE, f"{param} {complaint}.", param)
