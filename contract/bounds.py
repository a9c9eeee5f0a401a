"""Sizes past which input is refused before any work is spent on it. They stand above what people send."""

MAX_IMAGE_BYTES = 64 * 2**20  # a 48-megapixel JPEG has up to 25 MiB
MAX_IMAGE_PIXELS = 2**27  # a 108-megapixel photo passes, and one decoded copy takes at most 512 MiB
MAX_BODY_BYTES = 128 * 2**20  # the largest image is 86 MiB as base64
