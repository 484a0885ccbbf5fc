"""The settings by which each kind of processor resizes images and samples videos.

Their names are the keys of `mm_processor_kwargs`, as in transformers.
"""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from math import ceil, inf, sqrt
from typing import Any, ClassVar, Self

from jaxllm.types import checks
from jaxllm.types.errors import RequestError

MAX_TILES = 256  # that a setting may ask for, of one image
MAX_FRAMES = 2048  # that are taken from one video
MAX_ASPECT_RATIO = 200  # with `PixelRange`
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)

_MAX_PIXELS = 1 << 40


def _count(default: int | None, most: int = _MAX_PIXELS) -> Any:
    return field(default=default, metadata={"most": most})


@dataclass(frozen=True, kw_only=True)
class Adjustable:
    """Settings that a processor's file, the engine's option and a request change in turn."""

    size_keys: ClassVar[Mapping[str, str]] = {}  # the field for each key of `size`

    @property
    def keys(self) -> list[str]:
        return [each.name for each in fields(self)] + ["size"] * bool(self.size_keys)

    def adjusted(self, changes: Mapping[str, Any], source: str) -> Self:
        """Return these with the changes that concern them, among which `None` changes nothing."""
        declared = {each.name: each for each in fields(self)}
        checked: dict[str, Any] = {}
        for key, value in [*self._in_size(changes.get("size"), source), *changes.items()]:
            if key not in declared or value is None:
                continue
            name = f"{key} in {source}"
            if declared[key].type is bool:
                checked[key] = checks.switch(name, value)
            elif declared[key].type is float:
                checked[key] = checks.number(name, value, 0, inf)
            else:
                checked[key] = checks.integer(name, value, 1, declared[key].metadata["most"])
        return replace(self, **checked)

    def _in_size(self, size: Any, source: str) -> Iterator[tuple[str, Any]]:
        if size is None or not self.size_keys:
            return
        known = {name: name for name in self.size_keys.values()} | dict(self.size_keys)
        if not isinstance(size, Mapping) or any(size[key] for key in size.keys() - known.keys()):
            raise RequestError(
                f"size in {source} must be a dict of {' and '.join(self.size_keys)}; got "
                f"{reprlib.repr(size)}."
            )
        yield from ((known[key], value) for key, value in size.items() if key in known)


@dataclass(frozen=True, kw_only=True)
class Cutting(Adjustable):
    """How an image becomes tiles."""

    def most_tokens(self, side: int) -> int:
        """Return a bound on the tokens of a tile of any shape. A token is side² pixels."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PanAndScan(Cutting):
    """Gemma 3's settings: the whole image is one tile, and a long one may be followed by crops."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = _count(256)
    pan_and_scan_max_num_crops: int = _count(4, MAX_TILES)
    pan_and_scan_min_ratio_to_activate: float = 1.2


@dataclass(frozen=True, kw_only=True)
class Tiling(Cutting):
    """Llama 4's settings: the image is fitted into a grid of tiles."""

    max_patches: int = _count(16, MAX_TILES)
    resize_to_max_canvas: bool = False


@dataclass(frozen=True, kw_only=True)
class PixelRange(Cutting):
    """Qwen's settings: the image is one tile, scaled only if its area is outside a range."""

    size_keys: ClassVar = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}

    min_pixels: int = _count(56 * 56)
    max_pixels: int = _count(28 * 28 * 1280)

    def most_tokens(self, side: int) -> int:
        least, most = self.min_pixels / side**2, self.max_pixels / side**2
        # An image that grows has its sides rounded up, and one that shrinks keeps at least a row.
        grown = least + sqrt(least * MAX_ASPECT_RATIO) + sqrt(least / MAX_ASPECT_RATIO) + 1
        return int(max(most, grown, sqrt(most * MAX_ASPECT_RATIO)))


@dataclass(frozen=True, kw_only=True)
class LongestEdge(Cutting):
    """Pixtral's settings: the image is one tile, shrunk if a side is too long."""

    size_keys: ClassVar = {"longest_edge": "longest_edge"}

    longest_edge: int = _count(1024)

    def most_tokens(self, side: int) -> int:
        return ceil(self.longest_edge / side) ** 2


@dataclass(frozen=True, kw_only=True)
class TokenBudget(Cutting):
    """Gemma 4's settings: the image is one tile, scaled to nearly fill a budget of tokens."""

    max_soft_tokens: int = _count(280)

    def __post_init__(self) -> None:
        if self.max_soft_tokens not in TOKEN_BUDGETS:
            raise RequestError(
                f"max_soft_tokens must be one of {', '.join(map(str, TOKEN_BUDGETS))}; got "
                f"{self.max_soft_tokens}."
            )

    def most_tokens(self, side: int) -> int:
        return self.max_soft_tokens


@dataclass(frozen=True, kw_only=True)
class Sampling(Adjustable):
    """Which frames of a video are taken: evenly spaced ones, by their rate or their count."""

    do_sample_frames: bool = True
    fps: float = 2.0
    num_frames: int | None = _count(None, MAX_FRAMES)
    min_frames: int = _count(4, MAX_FRAMES)
    max_frames: int = _count(768, MAX_FRAMES)

    def adjusted(self, changes: Mapping[str, Any], source: str) -> Self:
        changes = dict(changes)
        if isinstance(rates := changes.get("fps"), list) and len(rates) <= 1:  # from qwen-vl-utils
            changes["fps"] = rates[0] if rates else None
        has_rate = changes.get("fps") is not None
        if has_rate:
            checks.number(f"fps in {source}", changes["fps"], 0.001, 1000)
            if changes.get("num_frames") is not None:
                raise RequestError(f"{source} has both fps and num_frames. Give one of them.")
        result = super().adjusted(changes, source)
        return replace(result, num_frames=None) if has_rate else result


@dataclass(frozen=True, kw_only=True)
class TimedByPositions(Sampling, PixelRange):
    """Qwen2.5-VL's video: one run of tokens, whose frames are resized as images are."""


@dataclass(frozen=True, kw_only=True)
class TimedByText(Sampling):
    """Qwen3-VL's video: a time is written before each tile, and all frames share their pixels."""

    size_keys: ClassVar = {"shortest_edge": "shortest_edge", "longest_edge": "longest_edge"}

    shortest_edge: int = _count(4096)  # despite their names, these are areas
    longest_edge: int = _count(25_165_824)


@dataclass(frozen=True, kw_only=True)
class Processor:
    """A family's processor, as it is where a checkpoint's files do not say otherwise."""

    cutting: Cutting
    sampling: Sampling | None = None  # if it takes videos
    resample: int = 3  # Pillow's number for the filter: 2 is bilinear, and 3 bicubic
    mean: tuple[float, ...] = (0.5,) * 3
    deviation: tuple[float, ...] = (0.5,) * 3
    normalizes: bool = True


CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
