"""Tells videos from images, in the one list of both that goes with a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

type Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Video:
    """A video in any of its forms. Whatever is not wrapped so is an image."""

    source: Any


def kind_of(item: Any) -> Kind:
    return "video" if isinstance(item, Video) else "image"


def has_metadata(video: Any) -> bool:
    """Whether it is vLLM's pair of frames and their metadata."""
    return isinstance(video, tuple) and len(video) == 2 and isinstance(video[1], Mapping)
