"""Cuts a picture into the square tiles that a vision tower takes."""

from math import floor
from typing import NamedTuple

from PIL import Image

from jaxllm.config.images import Cutting, PanAndScan, Tiling
from jaxllm.frontend.images.limits import MAX_PIXELS

type Size = tuple[int, int]  # width, height
type Box = tuple[int, int, int, int]  # left, top, right, bottom


class TiledImage(NamedTuple):
    tiles: list[bytes]  # each uint8 [side, side, 3], in the prompt's order
    columns: int = 1  # of Llama 4's grid


def tile_image(image: Image.Image, cutting: Cutting, side: int, resample: int) -> TiledImage:
    def squeezed(part: Image.Image) -> bytes:
        return _resized(part, (side, side), resample).tobytes()

    if isinstance(cutting, PanAndScan):
        crops = [squeezed(image.crop(box)) for box in _crops(image.size, cutting)]
        return TiledImage([squeezed(image), *crops])
    width, height = canvas = _canvas(image.size, cutting, side)
    if not cutting.resize_to_max_canvas:  # a picture grows only until it fills one tile
        canvas = min(max(image.width, side), width), min(max(image.height, side), height)
    fitted = _resized(image, _fitted(image.size, canvas), resample)
    # Beyond the picture, a crop is black.
    tiles = [
        fitted.crop((left, top, left + side, top + side)).tobytes()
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
