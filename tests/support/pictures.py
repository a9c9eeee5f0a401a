"""Pictures to send, and the content parts that carry them."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Shapes on a smooth ground: no two tiles are alike, and it compresses as well as a drawing does."""
    chance = random.Random(seed)
    ground = Image.frombytes("RGB", (4, 4), chance.randbytes(4 * 4 * 3))
    image = ground.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    for _ in range(12):
        left, top = chance.random() * width, chance.random() * height
        right, bottom = left + chance.random() * width / 3, top + chance.random() * height / 3
        shape = chance.choice([pen.ellipse, pen.rectangle])
        shape((left, top, right, bottom), fill=tuple(chance.randbytes(3)))
    return image


def red_circle() -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill="red")
    return image


def data_url(image: Image.Image, format: str = "PNG", label: str | None = None) -> str:
    """`label` is a media type to claim in place of the true one, such as "image/jpeg"."""
    file = io.BytesIO()
    image.save(file, format)
    return f"data:{label or f'image/{format.lower()}'};base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part(image: Image.Image, detail: str | None = None) -> dict[str, Any]:
    image_url = {"url": data_url(image)}
    if detail:
        image_url["detail"] = detail
    return {"type": "image_url", "image_url": image_url}
