"""How a checkpoint's processor prepares images, from its files and the user's settings."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import inf, isfinite
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from jaxllm.config.files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG
from jaxllm.config.image_options import image_limit
from jaxllm.config.options import EngineOptions
from jaxllm.config.settings import Settings
from jaxllm.config.vision import PixelLevels, VisionConfig
from jaxllm.types import checks
from jaxllm.types.errors import ConfigError, RequestError

MAX_TILES = 256  # that a setting may ask for, of one image

_BILINEAR = 2
_TURN_OFF = """Pass --limit-mm-per-prompt '{"image": 0}' to serve text only."""


@dataclass(frozen=True, kw_only=True)
class PanAndScan:
    """Gemma 3's settings: the whole image is one tile, and a long one may be followed by crops."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Llama 4's settings: the image is fitted into a grid of tiles."""

    max_patches: int = 16
    resize_to_max_canvas: bool = False


type Cutting = PanAndScan | Tiling


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    limit: int  # images in one prompt
    resample: int  # Pillow's number for the filter
    cutting: Cutting


def resolve_images(
    vision: VisionConfig | None, folder: Path, options: EngineOptions
) -> tuple[VisionConfig, ImageConfig] | tuple[None, None]:
    """Return the tower with its pixel levels, and the frontend's settings. None without images."""
    limit = image_limit(options.limit_mm_per_prompt)
    if vision is None or limit == 0:
        return None, None
    settings = _processor_settings(folder)
    _require_tile_size(settings, vision.tile_size)
    cutting: Cutting = Tiling() if vision.shuffle else PanAndScan()
    stored = {each.name: settings.get(each.name) for each in fields(cutting)}
    try:
        cutting = adjusted(cutting, stored, str(settings.file))
        cutting = adjusted(cutting, options.mm_processor_kwargs)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    levels = _pixel_levels(settings, in_bfloat16=isinstance(cutting, Tiling))
    resample = settings.count("resample", _BILINEAR, least=0, most=5)
    return (
        replace(vision, pixel_levels=levels),
        ImageConfig(limit=limit, resample=resample, cutting=cutting),
    )


def adjusted(cutting: Cutting, changes: Any, source: str = "mm_processor_kwargs") -> Cutting:
    """Return the settings with a user's changes, among which `None` changes nothing."""
    if changes is None:
        return cutting
    if not isinstance(changes, Mapping):
        raise RequestError(f"{source} must be a dict; got {reprlib.repr(changes)}.")
    kinds = {each.name: each.type for each in fields(cutting)}
    checked: dict[str, Any] = {}
    for key, value in changes.items():
        if key not in kinds:
            raise RequestError(
                f"{source} has {reprlib.repr(key)}, but this model takes only {', '.join(kinds)}."
            )
        if value is None:
            continue
        name = f"{key} in {source}"
        if kinds[key] is bool:
            checked[key] = checks.switch(name, value)
        elif kinds[key] is float:
            checked[key] = checks.number(name, value, 0, inf)
        else:
            checked[key] = checks.integer(name, value, 1, MAX_TILES if "max_" in key else None)
    return replace(cutting, **checked)


def _processor_settings(folder: Path) -> Settings:
    """Return the image processor's settings.

    As in transformers, the newer file wins. With neither, the family's defaults hold.
    """
    nested = Settings.read_optional(folder / PROCESSOR_CONFIG).section("image_processor")
    return nested if nested.values else Settings.read_optional(folder / IMAGE_PROCESSOR_CONFIG)


def _require_tile_size(settings: Settings, side: int) -> None:
    size = settings.get("size", side)
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    if size not in (side, [side, side]):
        raise settings.unsupported(
            f"images of size {reprlib.repr(size)} for a vision tower of {side} by {side}", _TURN_OFF
        )
    if not settings.flag("do_resize", True):
        raise settings.unsupported("images that are not resized (do_resize)", _TURN_OFF)


def _pixel_levels(settings: Settings, *, in_bfloat16: bool) -> PixelLevels:
    rescales, normalizes = settings.flag("do_rescale", True), settings.flag("do_normalize", True)
    # Llama 4's reference rounds after each operation, but only when it does both.
    dtype = bfloat16 if in_bfloat16 and rescales and normalizes else np.float32
    factor = settings.positive("rescale_factor", 1 / 255) if rescales else 1
    levels = np.tile(np.arange(256) * factor, (3, 1)).astype(dtype)
    if normalizes:
        mean, deviation = (_per_channel(settings, key) for key in ("image_mean", "image_std"))
        if not deviation.all():
            raise settings.invalid("image_std", "free of zeros")
        levels = (levels - mean.astype(dtype)) / deviation.astype(dtype)
    return tuple(map(tuple, levels.astype(float).tolist()))


def _per_channel(settings: Settings, key: str) -> np.ndarray:
    value = settings.get(key, 0.5)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(
        type(each) in (int, float) and isfinite(each) for each in values
    ):
        raise settings.invalid(key, "a number, or a list of three")
    return np.array(values, float)[:, None]
