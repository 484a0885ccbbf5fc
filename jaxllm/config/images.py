"""How a checkpoint's processor prepares images and videos, by its files and the options."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_dtypes import bfloat16

from jaxllm.config.files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, VIDEO_PROCESSOR_CONFIG
from jaxllm.config.image_options import media_limits, video_sampling
from jaxllm.config.options import EngineOptions
from jaxllm.config.processors import (
    TOKEN_BUDGETS,
    Adjustable,
    Cutting,
    Processor,
    Sampling,
    Tiling,
    TokenBudget,
)
from jaxllm.config.settings import Settings
from jaxllm.config.vision import MAX_PATCHES, PackedTower, PixelLevels, SquareTower, VisionConfig
from jaxllm.types.errors import ConfigError, RequestError

_TURN_OFF = "Pass --language-model-only to serve text only."
_KWARGS = "mm_processor_kwargs"


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    limit: int  # images in one prompt
    resample: int  # Pillow's number for the filter
    cutting: Cutting
    video_limit: int = 0
    sampling: Sampling | None = None  # if the model takes videos
    rounds_sides: bool = False  # of a shrunk image, to the nearest pixel, as mistral-common does

    def adjusted(self, changes: Any) -> Self:
        """Return these with a user's `mm_processor_kwargs`."""
        if changes is None:
            return self
        own: dict[str, Adjustable] = {"images_kwargs": self.cutting}
        own |= {"videos_kwargs": self.sampling} if self.sampling else {}
        _check_keys(changes, _KWARGS, [*(key for each in own.values() for key in each.keys), *own])
        for key, each in own.items():
            own[key] = each.adjusted(changes, _KWARGS)
            if (nested := changes.get(key)) is not None:
                _check_keys(nested, key, each.keys)
                own[key] = own[key].adjusted(nested, key)
        return replace(self, **dict(zip(("cutting", "sampling"), own.values(), strict=False)))  # type: ignore[arg-type]


def _check_keys(changes: Any, source: str, known: list[str]) -> None:
    if not isinstance(changes, Mapping):
        raise RequestError(f"{source} must be a dict; got {reprlib.repr(changes)}.")
    for key in changes:
        if key not in known:
            names = ", ".join(dict.fromkeys(known))
            raise RequestError(
                f"{source} has {reprlib.repr(key)}, but this model takes only {names}."
            )


def resolve_images(
    vision: VisionConfig | None, folder: Path, options: EngineOptions, max_model_len: int
) -> tuple[VisionConfig, ImageConfig] | tuple[None, None]:
    """Return the tower with its pixel levels, and the frontend's settings. None without images."""
    limit, video_limit = media_limits(options.limit_mm_per_prompt, options.language_model_only)
    if vision is None or not (limit or (video_limit and vision.processor.sampling)):
        return None, None
    processor, settings = vision.processor, _processor_settings(folder)
    _require_sizes(settings, vision)
    try:
        images = ImageConfig(
            limit=limit,
            resample=settings.count("resample", processor.resample, least=0, most=5),
            cutting=processor.cutting.adjusted(settings.values, str(settings.file)),
            video_limit=video_limit,
            sampling=_sampling(processor.sampling, folder, options),
        ).adjusted(options.mm_processor_kwargs)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    vision = replace(vision, pixel_levels=_pixel_levels(settings, processor))
    if isinstance(vision, PackedTower):
        vision = replace(
            vision, token_limit=min(_token_limit(vision, images, options), max_model_len)
        )
    return vision, images


def _sampling(default: Sampling | None, folder: Path, options: EngineOptions) -> Sampling | None:
    if default is None:
        return None
    settings = Settings.read_optional(folder / PROCESSOR_CONFIG).section("video_processor")
    for name in (VIDEO_PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG):  # in transformers' order
        settings = settings if settings.values else Settings.read_optional(folder / name)
    # A file that takes every frame is written for callers who have sampled them already.
    stored = settings.values | {"do_sample_frames": None}
    sampling = default.adjusted(stored, str(settings.file))
    return sampling.adjusted(video_sampling(options.media_io_kwargs), "media_io_kwargs")


def _token_limit(vision: PackedTower, images: ImageConfig, options: EngineOptions) -> int:
    """Return the most tokens of a tile, for which programs and memory are prepared."""
    cuttings = [each for each in (images.cutting, images.sampling) if isinstance(each, Cutting)]
    most = max(each.most_tokens(vision.token_side) for each in cuttings)
    if isinstance(images.cutting, TokenBudget):  # a request may ask for any that leaves a step room
        step = options.max_num_batched_tokens or 2 * TOKEN_BUDGETS[-1]
        most = max([most, *(budget for budget in TOKEN_BUDGETS if 2 * budget <= step)])
    return min(most, MAX_PATCHES // vision.merged**2)


def _processor_settings(folder: Path) -> Settings:
    """Return the image processor's settings.

    As in transformers, the newer file wins. With neither, the family's defaults hold.
    """
    nested = Settings.read_optional(folder / PROCESSOR_CONFIG).section("image_processor")
    return nested if nested.values else Settings.read_optional(folder / IMAGE_PROCESSOR_CONFIG)


def _require_sizes(settings: Settings, vision: VisionConfig) -> None:
    """Refuse a processor whose pictures would not suit the tower."""
    sides = {"merge_size": vision.merged, "pooling_kernel_size": vision.merged}
    sides |= {"size": vision.tile_size} if isinstance(vision, SquareTower) else {}
    sides |= {"patch_size": vision.patch_size} if isinstance(vision, PackedTower) else {}
    for key, side in sides.items():
        size = settings.get(key, side)
        if isinstance(size, dict):
            size = [size.get("height"), size.get("width")]
        if size not in (side, [side, side]):
            raise settings.unsupported(
                f"images of {key} {reprlib.repr(size)} for a vision tower of {side} by {side}",
                _TURN_OFF,
            )
    if not settings.flag("do_resize", True):
        raise settings.unsupported("images that are not resized (do_resize)", _TURN_OFF)


def _pixel_levels(settings: Settings, processor: Processor) -> PixelLevels:
    in_bfloat16 = isinstance(processor.cutting, Tiling)
    rescales = settings.flag("do_rescale", True)
    normalizes = settings.flag("do_normalize", processor.normalizes)
    # Llama 4's reference rounds after each operation, but only when it does both.
    dtype = bfloat16 if in_bfloat16 and rescales and normalizes else np.float32
    factor = settings.positive("rescale_factor", 1 / 255) if rescales else 1
    levels = np.tile(np.arange(256) * factor, (3, 1)).astype(dtype)
    if normalizes:
        mean = _per_channel(settings, "image_mean", processor.mean)
        deviation = _per_channel(settings, "image_std", processor.deviation)
        if not deviation.all():
            raise settings.invalid("image_std", "free of zeros")
        levels = (levels - mean.astype(dtype)) / deviation.astype(dtype)
    return tuple(map(tuple, levels.astype(float).tolist()))


def _per_channel(settings: Settings, key: str, default: tuple[float, ...]) -> np.ndarray:
    value = settings.get(key, list(default))
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(
        type(each) in (int, float) and isfinite(each) for each in values
    ):
        raise settings.invalid(key, "a number, or a list of three")
    return np.array(values, float)[:, None]
