"""The --image flag of `generate` and `chat`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllm.frontend import Frontend

_URL_STARTS = ("http://", "https://", "data:", "file:")


def add_arguments(parser: ArgumentParser, goes_with: str) -> None:
    parser.add_argument(
        "--image",
        metavar="FILE",
        action="append",
        default=[],
        help=f"An image for {goes_with}, as a file or a URL. Repeat the flag for several.",
    )


def read(frontend: Frontend, args: Namespace) -> list[bytes]:
    return frontend.read_images(
        [name if name.lower().startswith(_URL_STARTS) else Path(name) for name in args.image]
    )


def user_message(text: str, images: list[bytes]) -> dict[str, Any]:
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    return {"role": "user", "content": [*parts, text]}
