"""The size to which a picture is scaled for a tower that takes any shape."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from math import ceil, floor
from typing import Any

from jaxllm.config.images import ImageConfig
from jaxllm.config.processors import MAX_ASPECT_RATIO, LongestEdge, PixelRange, TokenBudget
from jaxllm.config.vision import PackedTower
from jaxllm.progress import muted
from jaxllm.types.errors import RequestError

type Size = tuple[int, int]  # width, height


@cache
def transformers_rules() -> dict[type, Callable[..., Any]]:
    """Import the rules of transformers' Pillow back ends, which takes about a second.

    The processors themselves would make floats of the pixels, where a tile keeps bytes.
    """
    with muted("transformers", lambda text: "PyTorch" in text):  # advice to install it
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen
    return {PixelRange: qwen.smart_resize, TokenBudget: gemma.get_aspect_ratio_preserving_size}


def image_size(size: Size, settings: ImageConfig, vision: PackedTower) -> Size:
    cutting, side = settings.cutting, vision.token_side
    if isinstance(cutting, PixelRange):
        return in_pixel_range(size, cutting.min_pixels, cutting.max_pixels, vision)
    if isinstance(cutting, TokenBudget):
        patches, rule = (
            cutting.max_soft_tokens * vision.merged**2,
            transformers_rules()[TokenBudget],
        )
        height, width = rule(size[1], size[0], vision.patch_size, patches, vision.merged)
        return _checked((width, height), vision)
    assert isinstance(cutting, LongestEdge)
    ratio = max(1, max(size) / cutting.longest_edge)
    whole: Callable[[float], int] = round if settings.rounds_sides else floor
    width, height = (side * ceil(max(1, whole(each / ratio)) / side) for each in size)
    return _checked((width, height), vision)


def in_pixel_range(
    size: Size, least: int | Fraction, most: int | Fraction, vision: PackedTower
) -> Size:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise RequestError(
            f"It has {size[0]} by {size[1]} pixels, and this model takes no side over "
            f"{MAX_ASPECT_RATIO} times the other. Cut it up, or pad it."
        )
    rule = transformers_rules()[PixelRange]
    height, width = rule(size[1], size[0], vision.token_side, min(least, most), most)
    return _checked((width, height), vision)


def _checked(size: Size, vision: PackedTower) -> Size:
    columns, rows = (each // vision.token_side for each in size)
    if rows * columns > vision.max_tile_tokens:
        raise RequestError(
            f"At {size[0]} by {size[1]} pixels it takes {rows * columns} tokens, and this engine "
            f"encodes at most {vision.max_tile_tokens} at once. Scale it down, or bound it with "
            "mm_processor_kwargs. The engine's own --mm-processor-kwargs and --max-model-len set "
            "that limit."
        )
    if vision.max_side and max(rows, columns) > vision.max_side:
        raise RequestError(
            f"It takes {columns} by {rows} tokens, and this model has positions for "
            f"{vision.max_side} along a side. Cut it up, or pad it."
        )
    return size
