"""Samples the frames of a video, and makes a tile of each group that the tower takes together."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxllm.config.images import ImageConfig
from jaxllm.config.processors import MAX_FRAMES, PixelRange, Sampling, TimedByPositions, TimedByText
from jaxllm.config.vision import PackedTower
from jaxllm.frontend.images import limits
from jaxllm.frontend.images.decode import decode
from jaxllm.frontend.images.sizes import Size, in_pixel_range
from jaxllm.frontend.images.tiles import TiledImage, tile_of
from jaxllm.frontend.images.video_files import VideoFile
from jaxllm.frontend.media import has_metadata
from jaxllm.types import checks
from jaxllm.types.errors import RequestError


class _Clip(NamedTuple):
    """The frames that are taken from a video."""

    frames: Iterator[Image.Image]
    indices: list[int]  # of those frames, in the whole video
    total: int  # of the whole video's frames
    fps: float  # of the whole video


def tile_video(
    given: Any, settings: ImageConfig, vision: PackedTower, check_room: Callable[[int, int], None]
) -> TiledImage:
    """Tile a file's bytes, or frames. `check_room` is told the tokens and bytes before the work."""
    assert settings.sampling is not None
    clip, group = _clip(given, settings.sampling, vision.frames), vision.frames
    padding = -len(clip.indices) % group  # the last frame is repeated
    indices = clip.indices + clip.indices[-1:] * padding
    first = next(clip.frames)
    width, height = size = _frame_size(first.size, len(indices), settings, vision)
    pixels = len(indices) * width * height
    check_room(pixels // group // vision.token_side**2, 3 * pixels)
    resized = (frame.resize(size, settings.resample) for frame in chain([first], clip.frames))
    groups = (some + some[-1:] * (group - len(some)) for some in batched(resized, group))
    if isinstance(settings.sampling, TimedByText):
        seconds = [
            (ends[0] / clip.fps + ends[-1] / clip.fps) / 2 for ends in batched(indices, group)
        ]
        return TiledImage([tile_of(some, vision) for some in groups], seconds=seconds)
    # In float32, as transformers has it: a time that is rounded otherwise may be one less.
    interval = np.float32(group / (len(clip.indices) / clip.total * clip.fps))
    interval *= np.float32(vision.times_per_second)
    tiles = [
        tile_of(some, vision, time=int(np.float32(index) * interval) if index else None)
        for index, some in enumerate(groups)
    ]
    return TiledImage(tiles)


def _frame_size(size: Size, frames: int, settings: ImageConfig, vision: PackedTower) -> Size:
    sampling, cutting = settings.sampling, settings.cutting
    if isinstance(sampling, TimedByPositions):
        return in_pixel_range(size, sampling.min_pixels, sampling.max_pixels, vision)
    assert isinstance(sampling, TimedByText) and isinstance(cutting, PixelRange)
    if (scale := vision.token_side / min(size)) > 1:
        size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
    most = min(Fraction(sampling.longest_edge, frames), Fraction(cutting.max_pixels))
    return in_pixel_range(size, Fraction(sampling.shortest_edge, frames), most, vision)


def _clip(given: Any, sampling: Sampling, group: int) -> _Clip:
    if isinstance(given, bytes | bytearray | memoryview):
        file = VideoFile(bytes(given))
        indices = _sampled(file.count, file.fps, sampling, group)
        return _Clip(file.frames(indices), indices, file.count, file.fps)
    pair: tuple[Any, Mapping[str, Any]] = given if has_metadata(given) else (given, {})
    frames, metadata = pair
    if not isinstance(frames, list | tuple) and getattr(frames, "ndim", None) != 4:
        raise RequestError(
            "A video must be a file's bytes, a pathlib.Path, a URL, a list of frames or an array "
            f"of them, or such frames and a dict of their metadata; got {reprlib.repr(given)}."
        )
    count, fps = len(frames), sampling.fps
    if metadata.get("fps") is not None:
        fps = checks.number("fps in its metadata", metadata["fps"], 0.001, 100_000)
    if metadata and metadata.get("frames_indices") is None:  # these are all of its frames
        indices = _sampled(count, fps, sampling, group)
        return _Clip((decode(frames[index]) for index in indices), indices, count, fps)
    _check_taken(count)
    indices = _given_indices(metadata, count) if metadata else list(range(count))
    total = metadata.get("total_num_frames")
    total = indices[-1] + 1 if total is None else checks.int_if_whole(total)
    total = checks.integer("total_num_frames in its metadata", total, indices[-1] + 1)
    limits.check_length(total, fps)
    return _Clip(map(decode, frames), indices, total, fps)


def _given_indices(metadata: Mapping[str, Any], count: int) -> list[int]:
    given, name = metadata["frames_indices"], "frames_indices in its metadata"
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence) or len(given) != count:
        raise RequestError(f"{name} must be a list of {count}; got {reprlib.repr(given)}.")
    indices = [checks.integer(f"Each of {name}", index, 0) for index in given]
    if indices != sorted(indices):
        raise RequestError(f"{name} must be in order; got {reprlib.repr(given)}.")
    return indices


def _sampled(count: int, fps: float, sampling: Sampling, group: int) -> list[int]:
    """Return the indices of the frames that transformers' video processors take."""
    limits.check_length(count, fps)
    if not sampling.do_sample_frames:
        _check_taken(count)
        return list(range(count))
    wanted = min(max(count / fps * sampling.fps, sampling.min_frames), sampling.max_frames)
    if isinstance(sampling, TimedByText):
        taken = min(sampling.num_frames or int(wanted), count)
        return np.linspace(0, count - 1, taken).round().astype(int).tolist()
    wanted = round(sampling.num_frames / group) * group if sampling.num_frames else wanted
    taken = max(1, int(min(wanted, count) // group) * group)
    return (np.arange(taken) * (count / taken)).astype(np.float32).astype(int).tolist()


def _check_taken(count: int) -> None:
    if not 0 < count <= MAX_FRAMES:
        raise RequestError(
            f"It has {count} frames to be taken as they are, but must have 1 to {MAX_FRAMES}."
        )
