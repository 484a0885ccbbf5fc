"""Checks of the options about images and videos that need no model."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.config.processors import MAX_FRAMES
from jaxllm.types.errors import ConfigError

DEFAULT_IMAGE_LIMIT = 999  # vLLM's
ANY_DOMAIN = "*"

_MODALITIES = ("image", "video", "audio")
# Beside a count, vLLM takes the size of the input with which it measures its memory.
_HINTS = ("width", "height", "num_frames", "length")
_HOST = re.compile(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", re.ASCII | re.IGNORECASE)


def media_limits(limits: Mapping[str, Any] | None, text_only: bool = False) -> tuple[int, int]:
    """Return the most images and the most videos in a prompt, from `limit_mm_per_prompt`."""
    counts = {name: _count(name, limit) for name, limit in (limits or {}).items()}
    images = counts.get("image", DEFAULT_IMAGE_LIMIT)
    videos = counts.get("video", DEFAULT_IMAGE_LIMIT if images else 0)
    return (0, 0) if text_only else (images, videos)


def video_sampling(media_io_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return what `media_io_kwargs` says, in the keys of `mm_processor_kwargs`."""
    given = dict(media_io_kwargs or {})
    video = given.pop("video", {})
    if given or not isinstance(video, dict) or video.keys() - {"num_frames", "fps"}:
        raise ConfigError(
            "media_io_kwargs (--media-io-kwargs) takes only a video's num_frames and fps, as "
            f'{{"video": {{"num_frames": 64, "fps": 1}}}}; got {reprlib.repr(media_io_kwargs)}.'
        )
    most, fps = video.get("num_frames"), video.get("fps")  # -1 sets no bound
    return {"max_frames": MAX_FRAMES if most == -1 else most, "fps": None if fps == -1 else fps}


def idle_limits(limits: Mapping[str, Any] | None, *, takes_videos: bool) -> list[str]:
    """Return the entries of `limit_mm_per_prompt` that have no effect here."""
    idle = []
    for name, limit in (limits or {}).items():
        if name not in _MODALITIES[: 1 + takes_videos] and _count(name, limit):
            idle.append(name)
        elif isinstance(limit, dict):
            idle += [f"{name}.{hint}" for hint in _HINTS if hint in limit]
    return idle


def check_domains(domains: Sequence[str] | None) -> None:
    for domain in domains or ():
        if domain != ANY_DOMAIN and not _HOST.fullmatch(domain):
            raise ConfigError(
                "allowed_media_domains (--allowed-media-domains) takes whole host names, such as "
                f"upload.wikimedia.org, with no scheme, port or path; got {reprlib.repr(domain)}."
            )


def _count(modality: str, limit: Any) -> int:
    count = limit
    if isinstance(limit, dict) and limit.keys() <= {"count", *_HINTS}:
        count = limit.get("count", DEFAULT_IMAGE_LIMIT)
    if modality not in _MODALITIES or type(count) is not int or count < 0:
        raise ConfigError(
            "limit_mm_per_prompt (--limit-mm-per-prompt) must give image, video or audio a count "
            f'of 0 or more, such as {{"image": 4}}, not {reprlib.repr({modality: limit})}.'
        )
    return count
