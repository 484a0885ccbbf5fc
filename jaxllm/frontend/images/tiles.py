"""Turns a picture into the tiles that a vision tower takes."""

import hashlib
from collections.abc import Sequence
from math import floor
from typing import NamedTuple

from PIL import Image

from jaxllm.config.images import ImageConfig
from jaxllm.config.processors import PanAndScan, Tiling
from jaxllm.config.vision import PackedTower, SquareTower, VisionConfig
from jaxllm.frontend.images.limits import MAX_PIXELS
from jaxllm.frontend.images.sizes import Size, image_size
from jaxllm.types.requests import Tile

type Box = tuple[int, int, int, int]  # left, top, right, bottom


class TiledImage(NamedTuple):
    """An image or a video."""

    tiles: list[Tile]  # in the prompt's order, but with no place in it yet
    columns: int = 1  # of Llama 4's grid
    seconds: Sequence[float] = ()  # when each tile of a video is, if the prompt says so


def tile_of(frames: Sequence[Image.Image], vision: VisionConfig, time: int | None = None) -> Tile:
    pixels = b"".join(frame.tobytes() for frame in frames)
    key = hashlib.sha256(repr(frames[0].size).encode())
    key.update(pixels)
    columns, rows = (side // vision.token_side for side in frames[0].size)
    shape = {"rows": rows, "columns": columns, "row_gap": vision.row_gap}
    return Tile(start=0, key=key.digest(), pixels=pixels, time=time, **shape)


def tile_image(image: Image.Image, settings: ImageConfig, vision: VisionConfig) -> TiledImage:
    cutting, resample = settings.cutting, settings.resample
    if isinstance(vision, PackedTower):
        size = image_size(image.size, settings, vision)
        return TiledImage([tile_of([_resized(image, size, resample)], vision)])
    assert isinstance(vision, SquareTower)
    side = vision.tile_size

    def squeezed(part: Image.Image) -> Tile:
        return tile_of([_resized(part, (side, side), resample)], vision)

    if isinstance(cutting, PanAndScan):
        crops = [squeezed(image.crop(box)) for box in _crops(image.size, cutting)]
        return TiledImage([squeezed(image), *crops])
    assert isinstance(cutting, Tiling)
    width, height = canvas = _canvas(image.size, cutting, side)
    if not cutting.resize_to_max_canvas:  # a picture grows only until it fills one tile
        canvas = min(max(image.width, side), width), min(max(image.height, side), height)
    fitted = _resized(image, _fitted(image.size, canvas), resample)
    # Beyond the picture, a crop is black.
    tiles = [
        tile_of([fitted.crop((left, top, left + side, top + side))], vision)
        for top in range(0, height, side)
        for left in range(0, width, side)
    ]
    return TiledImage([*tiles, squeezed(image)] if len(tiles) > 1 else tiles, width // side)


def _resized(image: Image.Image, size: Size, resample: int) -> Image.Image:
    # Pillow sets the width first, which would blow a very tall and thin picture up.
    if size[0] * image.height > MAX_PIXELS:
        image = image.resize((image.width, size[1]), resample)
    return image.resize(size, resample)


def _crops(size: Size, settings: PanAndScan) -> list[Box]:
    long, short, least = max(size), min(size), settings.pan_and_scan_min_crop_size
    if not settings.do_pan_and_scan or long / short < settings.pan_and_scan_min_ratio_to_activate:
        return []
    count = min(floor(long / short + 0.5), long // least)
    count = min(max(count, 2), settings.pan_and_scan_max_num_crops)
    length = -(-long // count)
    if min(length, short) < least:
        return []
    spans = [(start, min(start + length, long)) for start in range(0, long, length)]
    is_wide = size[0] == long
    return [(start, 0, end, short) if is_wide else (0, start, short, end) for start, end in spans]


def _canvas(size: Size, settings: Tiling, side: int) -> Size:
    """Return the smallest of the canvases that hold the image most tightly, or shrink it least."""
    most = settings.max_patches
    scales = {
        (columns * side, rows * side): min(columns * side / size[0], rows * side / size[1])
        for rows in range(1, most + 1)
        for columns in range(1, most // rows + 1)
    }
    roomy = [scale for scale in scales.values() if scale >= 1]
    best = min(roomy) if roomy and not settings.resize_to_max_canvas else max(scales.values())
    equals = [canvas for canvas, scale in scales.items() if scale == best]
    return min(equals, key=lambda canvas: canvas[0] * canvas[1])


def _fitted(size: Size, box: Size) -> Size:
    """Return the largest size with this aspect ratio that fits in the box."""
    across, down = box[0] / size[0], box[1] / size[1]
    if across < down:
        return box[0], max(1, min(floor(size[1] * across), box[1]))
    return max(1, min(floor(size[0] * down), box[0])), box[1]
