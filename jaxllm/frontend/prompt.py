"""A prompt as token ids, and the checks of the forms that it arrives in."""

import reprlib
from array import array
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm.frontend.chat_format import AnswerFormat
from jaxllm.frontend.media import Video, has_metadata
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import Tile
from jaxllm.types.token_ids import TokenIds

# Images are known by their pixels, so their uuids add nothing.
_EXTRA_KEYS = ("multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids", "cache_salt")


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    tiles: list[Tile] = field(default_factory=list, repr=False)
    cache_salt: str | None = field(default=None, repr=False)
    # Of a chat whose format says how its answers are read.
    answer_format: AnswerFormat | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class StartedPrompt:
    """What is kept of a prompt while its answers are made."""

    token_ids: TokenIds
    text: str | None


def split_prompt(prompt: Any) -> tuple[str | None, list[Any] | None]:
    """Return the text and the token ids of any of vLLM's prompt forms. One may be None."""
    if isinstance(prompt, str):
        return prompt, None
    if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], str | Mapping)):
        return None, prompt
    if isinstance(prompt, Mapping):
        given = {key: value for key, value in prompt.items() if key not in _EXTRA_KEYS}
        text, token_ids = given.pop("prompt", None), given.pop("prompt_token_ids", None)
        if not given and not (text is None and token_ids is None):
            return (
                None if text is None else checks.text("prompt", text),
                None if token_ids is None else _as_list(token_ids),
            )
        prompt = {key: "..." if key == "cache_salt" else value for key, value in prompt.items()}
    raise RequestError(
        'A prompt must be a string, {"prompt": text} or {"prompt_token_ids": ids}; got '
        f"{reprlib.repr(prompt)}. Messages go to chat."
    )


def media_of(multi_modal_data: Any) -> list[Any]:
    """Return a prompt's images, and then its videos."""
    if multi_modal_data is None:
        return []
    if not isinstance(multi_modal_data, Mapping):
        raise RequestError(
            f'multi_modal_data must be {{"image": ...}}; got {reprlib.repr(multi_modal_data)}.'
        )
    for modality, items in multi_modal_data.items():
        if modality not in ("image", "video") and _items(items):
            raise RequestError(
                f"multi_modal_data has {reprlib.repr(modality)}, but jaxllm takes only "
                '"image" and "video".'
            )
    videos = _videos(multi_modal_data.get("video"))
    return [*_items(multi_modal_data.get("image")), *map(Video, videos)]


def _videos(given: Any) -> list[Any]:
    """Tell a list of videos from one video that is a list of frames, or has its metadata."""
    if not isinstance(given, list | tuple):
        return [] if given is None else [given]
    are_frames = given and (hasattr(given[0], "getpixel") or getattr(given[0], "ndim", 0) in (2, 3))
    return [given] if are_frames or has_metadata(given) else list(given)


def _items(given: Any) -> list[Any]:
    if isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4:
        return list(given)
    return [] if given is None else [given]


def checked_token_ids(
    name: str, token_ids: Collection[Any], vocab_size: int, *, also: int | None = None
) -> list[int]:
    """Copy the ids as plain integers, checking that each is in the vocabulary or is `also`."""
    if len(token_ids) == 0:
        return []
    plain = set(map(type, token_ids)) == {int}
    if plain and min(token_ids) >= 0 and max(token_ids) < vocab_size:
        return list(token_ids)
    name = f"Each token id in {name}"
    return [
        id if type(id) is int and id == also else checks.integer(name, id, 0, vocab_size - 1)
        for id in token_ids
    ]


def packed_token_ids(name: str, token_ids: Sequence[Any], vocab_size: int) -> TokenIds:
    """Check the ids as `checked_token_ids` does and pack them, in NumPy where possible."""
    with suppress(TypeError, OverflowError):
        # Protobuf's lists are arrays already. "I" is the quickest code to fill from any other.
        ids = np.asarray(token_ids if hasattr(token_ids, "__array__") else array("I", token_ids))
        if ids.dtype.kind in "iu" and ids.ndim == 1:
            least, most = ids.item(ids.argmin()), ids.item(ids.argmax())  # quicker than min and max
            like_bools = np.flatnonzero(ids <= 1).tolist() if least <= 1 else ()
            has_bools = bool in map(type, map(token_ids.__getitem__, like_bools))
            if least >= 0 and most < vocab_size and not has_bools:
                return TokenIds(ids.astype(np.int32).tobytes())
    return TokenIds.of(checked_token_ids(name, token_ids, vocab_size))


def _as_list(token_ids: Any) -> list[Any]:
    if type(token_ids) is list:
        return token_ids
    if hasattr(token_ids, "tolist"):  # an array
        token_ids = token_ids.tolist()
    if not isinstance(token_ids, Collection) or isinstance(token_ids, str | bytes | Mapping):
        raise RequestError(
            f"prompt_token_ids must be a list of integers; got {reprlib.repr(token_ids)}."
        )
    return list(token_ids)
