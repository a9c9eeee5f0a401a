"""Precomputed image features, reshaped without touching their values."""

import math

from ...contract.arrays import Array


def as_rows(features: Array, width: int) -> Array:
    """One image's [rows, width], which may come with a batch axis of 1."""
    shape = features.shape[1:] if len(features.shape) == 3 and features.shape[0] == 1 else features.shape
    if len(shape) != 2 or shape[0] < 1 or shape[1] != width:
        raise ValueError(f"expected the shape [rows, {width}] for one image, not {list(features.shape)}")
    return Array(features.dtype, shape, features.data)


def as_tiles(features: Array, tile_rows: int, width: int) -> list[Array]:
    """One image's [tiles, tile_rows, width], which may come flattened or with a batch axis of 1."""
    num_tiles = math.prod(features.shape) // (tile_rows * width)
    shapes = [(num_tiles, tile_rows, width), (num_tiles * tile_rows, width)]
    if num_tiles < 1 or not any(features.shape in (shape, (1, *shape)) for shape in shapes):
        raise ValueError(f"expected the shape [tiles, {tile_rows}, {width}], not {list(features.shape)}")
    tile_bytes = len(features.data) // num_tiles
    return [
        Array(features.dtype, (tile_rows, width), features.data[start : start + tile_bytes])
        for start in range(0, len(features.data), tile_bytes)
    ]
