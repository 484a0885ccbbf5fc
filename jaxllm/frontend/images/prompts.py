"""Puts images into a prompt: expands their placeholders, and says where each tile belongs."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from jaxllm.config.engine import EngineConfig
from jaxllm.config.images import Cutting, adjusted
from jaxllm.frontend.images.decode import decode
from jaxllm.frontend.images.placeholders import ImageTokens, image_tokens_of
from jaxllm.frontend.images.tiles import TiledImage, tile_image
from jaxllm.frontend.images.urls import Urls
from jaxllm.frontend.prompt import Prompt, checked_token_ids
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import Tile

# One picture at the pixel limit takes about 1 GiB while it is decoded.
MAX_DECODING_AT_ONCE = 4
MAX_TILE_BYTES = 1 << 30  # of one prompt
MAX_SECONDS = 60.0  # after which a prompt begins no more downloads


class ImagePrompts:
    """Turns images into tiles, and their placeholders into feature tokens. It is thread-safe."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None, *, trusted: bool) -> None:
        assert config.model.vision and config.images
        self._vision, self._images = config.model.vision, config.images
        self._vocab_size = config.model.vocab_size
        self.max_model_len = config.max_model_len
        self._tokenizer = tokenizer
        self._special = (
            image_tokens_of(self._vision, self._images.cutting, tokenizer) if tokenizer else None
        )
        self.urls = Urls(config.options, trusted=trusted)
        self._decoding = threading.Semaphore(MAX_DECODING_AT_ONCE)

    def placeholder(self) -> str:
        return self._required_tokens().placeholder

    def cutting(self, mm_processor_kwargs: Any) -> Cutting:
        return adjusted(self._images.cutting, mm_processor_kwargs)

    def check_count(self, count: int) -> None:
        if count > self._images.limit:
            raise RequestError(
                f"The prompt has {count} images, and the limit is {self._images.limit}. Send "
                "fewer, or raise --limit-mm-per-prompt."
            )

    def from_text(
        self, text: str, images: Sequence[Any], cutting: Cutting, encode: Callable[[str], list[int]]
    ) -> Prompt:
        if not images and self._special is None:
            return Prompt(encode(text), text)
        special = self._required_tokens()
        if special.feature in text:
            raise RequestError(
                f"The text holds {special.feature}, which is reserved for an image's features. "
                f"Remove it; {special.placeholder} marks the place of an image."
            )
        tiled = self._tile_all(images, text.count(special.placeholder), cutting)
        # Expanded as text, because a newline that it adds merges with one beside it.
        return self._with_tiles(encode(self._expanded(text, tiled.copy())), text, tiled)

    def from_token_ids(self, prompt: Prompt, images: Sequence[Any], cutting: Cutting) -> Prompt:
        """Add images to ids that hold a placeholder for each, or are expanded already."""
        self._check_room(len(prompt.token_ids), "The prompt has")
        token_ids = self.checked_token_ids("prompt_token_ids", prompt.token_ids)
        if self._tokenizer is None or self._vision.token_id in token_ids:
            return self._with_tiles(
                token_ids, prompt.text, self._tile_all(images, len(images), cutting)
            )
        tokenizer = self._tokenizer
        [placeholder] = tokenizer.encode(self.placeholder(), add_special_tokens=False)
        tiled = self._tile_all(images, token_ids.count(placeholder), cutting)
        left, expanded = tiled.copy(), []
        # Only placeholders and the white space around them are tokenized again.
        runs = groupby(
            token_ids, lambda id: id == placeholder or tokenizer.pieces.text(id).isspace()
        )
        for run in (list(ids) for _, ids in runs):
            if placeholder in run:
                text = self._expanded(tokenizer.decode(run), left)
                run = tokenizer.encode(text, add_special_tokens=False)
            expanded += run
        return self._with_tiles(expanded, prompt.text, tiled)

    def checked_token_ids(self, name: str, token_ids: Sequence[Any]) -> list[int]:
        """Check ids, but let the feature token pass even if it lies outside the vocabulary."""
        return checked_token_ids(name, token_ids, self._vocab_size, also=self._vision.token_id)

    def for_engine(self, prompt: Prompt) -> list[int]:
        """Return the prompt's ids, with a stand-in for a feature token outside the vocabulary."""
        feature = self._vision.token_id
        if feature < self._vocab_size:
            return prompt.token_ids
        # The features replace it anyway. A token that is in the prompt changes no penalty.
        stand_in = next((id for id in prompt.token_ids if id != feature), 0)
        return [stand_in if id == feature else id for id in prompt.token_ids]

    def _required_tokens(self) -> ImageTokens:
        if self._special is None:
            raise RequestError(
                "The tokenizer lacks the special tokens with which this model marks an image. "
                "Start with the model's own tokenizer."
            )
        return self._special

    def _tile_all(
        self, images: Sequence[Any], placeholders: int, cutting: Cutting
    ) -> list[TiledImage]:
        if placeholders != len(images):
            raise RequestError(
                f"The prompt has {placeholders} {self.placeholder()} placeholder(s) but "
                f"{len(images)} image(s). Write one for each image. In a chat the template writes "
                "them, so leave them out of the text."
            )
        tiled: list[TiledImage] = []
        deadline = time.monotonic() + MAX_SECONDS
        tiles = len(images)  # the least that they can come to, as far as is known
        for number, image in enumerate(images, 1):
            self._check_room(tiles * self._vision.tokens_per_tile, "The images take at least")
            self._check_tile_bytes(tiles)
            try:
                if isinstance(image, str) and time.monotonic() > deadline:
                    raise RequestError(
                        f"The images before it took over {MAX_SECONDS:g} s to read. Send fewer, or "
                        "send the images themselves."
                    )
                tiled.append(self._tile(image, cutting))
            except RequestError as error:
                raise RequestError(f"Image {number} of {len(images)}: {error}") from None
            tiles += len(tiled[-1].tiles) - 1
        self._check_tile_bytes(tiles)
        return tiled

    def _tile(self, image: Any, cutting: Cutting) -> TiledImage:
        if isinstance(image, str | os.PathLike):
            image = self.urls.read(image)
        with self._decoding:
            return tile_image(decode(image), cutting, self._vision.tile_size, self._images.resample)

    def _expanded(self, text: str, tiled: list[TiledImage]) -> str:
        """Expand each placeholder in the text, popping its image from `tiled`."""
        special, length = self._required_tokens(), self._vision.tokens_per_tile
        first, *others = text.split(special.placeholder)
        return first + "".join(special.expand(tiled.pop(0), length) + after for after in others)

    def _with_tiles(
        self, token_ids: list[int], text: str | None, tiled: list[TiledImage]
    ) -> Prompt:
        if not tiled:
            return Prompt(token_ids, text)
        feature, length = self._vision.token_id, self._vision.tokens_per_tile
        squares = [pixels for each in tiled for pixels in each.tiles]
        positions = [position for position, id in enumerate(token_ids) if id == feature]
        starts = positions[::length]
        runs = [start + offset for start in starts for offset in range(length)]
        if len(starts) != len(squares) or positions != runs:
            raise RequestError(
                f"The images make {len(squares)} tile(s), each of which needs a run of {length} "
                f"tokens of id {feature}, but the prompt has {len(positions)} such tokens. Pass "
                "the ids that transformers' processor gives for these images or, unless with "
                "--skip-tokenizer-init, one placeholder for each image."
            )
        tiles = [
            Tile(start=start, key=hashlib.sha256(pixels).digest(), pixels=pixels)
            for start, pixels in zip(starts, squares, strict=True)
        ]
        return Prompt(token_ids, text, tiles)

    def _check_room(self, tokens: int, subject: str) -> None:
        if tokens >= self.max_model_len:
            raise RequestError(
                f"{subject} {tokens} tokens, but max_model_len is {self.max_model_len}. Send "
                "less, or raise --max-model-len."
            )

    def _check_tile_bytes(self, tiles: int) -> None:
        if tiles > (most := MAX_TILE_BYTES // (3 * self._vision.tile_size**2)):
            raise RequestError(f"The images make over {most} tiles, the limit. Send fewer images.")
