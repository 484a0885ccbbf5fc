"""Puts images and videos into a prompt: expands placeholders, and says where each tile belongs."""

import dataclasses
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any

from msgspec.structs import replace

from jaxllm.config.engine import EngineConfig
from jaxllm.config.images import ImageConfig
from jaxllm.config.processors import PanAndScan, TimedByText
from jaxllm.config.vision import PackedTower, SquareTower
from jaxllm.frontend.images import limits, sizes
from jaxllm.frontend.images.decode import decode
from jaxllm.frontend.images.placeholders import ImageTokens, tokens_for
from jaxllm.frontend.images.tiles import TiledImage, tile_image
from jaxllm.frontend.images.urls import Urls
from jaxllm.frontend.images.videos import tile_video
from jaxllm.frontend.media import Kind, Video, kind_of
from jaxllm.frontend.prompt import Prompt, checked_token_ids
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types.errors import RequestError

# One picture at the pixel limit takes about 1 GiB while it is decoded.
MAX_DECODING_AT_ONCE = 4
MAX_VIDEOS_AT_ONCE = 2  # beside those, so that no image waits for a video
MAX_TILE_BYTES = 1 << 30  # of one prompt
MAX_SECONDS = 60.0  # after which a prompt begins no more downloads or videos

type Tiled = dict[Kind, list[TiledImage]]


class ImagePrompts:
    """Turns media into tiles, and their placeholders into feature tokens. It is thread-safe."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None, *, trusted: bool) -> None:
        assert config.model.vision and config.images
        self._vision, rounds = config.model.vision, config.options.tokenizer_mode == "mistral"
        self._images = dataclasses.replace(config.images, rounds_sides=rounds)
        self._vocab_size = config.model.vocab_size
        self.max_model_len = config.max_model_len
        self._tokenizer = tokenizer
        self._feature_ids: dict[Kind, int] = {"image": self._vision.token_id}
        if self._vision.video_token_id is not None:
            self._feature_ids["video"] = self._vision.video_token_id
        self._special = {
            kind: special
            for kind, token_id in self._feature_ids.items()
            if tokenizer and (special := tokens_for(token_id, self._vision, tokenizer))
        }
        self.urls = Urls(config.options, trusted=trusted)
        self._decoding = threading.Semaphore(MAX_DECODING_AT_ONCE)
        self._decoding_videos = threading.Semaphore(MAX_VIDEOS_AT_ONCE)
        if isinstance(self._vision, PackedTower):
            sizes.transformers_rules()  # or the first request would wait for it

    def placeholder(self, kind: Kind) -> str:
        return self._required_tokens(kind).in_chat

    def settings(self, mm_processor_kwargs: Any) -> ImageConfig:
        return self._images.adjusted(mm_processor_kwargs)

    def check_counts(self, media: Sequence[Any]) -> None:
        most = {"image": self._images.limit, "video": self._images.video_limit}
        for kind, count in Counter(map(kind_of, media)).items():
            if kind not in self._feature_ids:
                raise RequestError(
                    "jaxllm runs this model on images, but not on videos. Send frames as images, "
                    "or use a model such as Qwen/Qwen3-VL-8B-Instruct."
                )
            if count > most[kind]:
                raise RequestError(
                    f"The prompt has {count} {kind}s, and the limit is {most[kind]}. Send fewer, "
                    "or raise --limit-mm-per-prompt."
                )

    def from_text(
        self,
        text: str,
        media: Sequence[Any],
        settings: ImageConfig,
        encode: Callable[[str], list[int]],
    ) -> Prompt:
        special = self._special_for(media)
        if not media and all(each.feature == each.placeholder for each in special.values()):
            return Prompt(encode(text), text)  # as in vLLM, a text may then speak of such tokens
        for each in special.values():
            if each.feature != each.placeholder and each.feature in text:
                raise RequestError(
                    f"The text holds {each.feature}, which is reserved for an image's features. "
                    f"Remove it; {each.placeholder} marks the place of an image."
                )
        self._check_placeholders(media, text.count)
        tiled = self._tile_all(media, settings)
        # Expanded as text, because a newline that it adds merges with one beside it.
        return self._with_tiles(encode(self._expanded(text, _queues(tiled))), text, tiled)

    def from_token_ids(self, prompt: Prompt, media: Sequence[Any], settings: ImageConfig) -> Prompt:
        """Add media to ids that hold a placeholder for each, or are expanded already."""
        self._check_room(len(prompt.token_ids), "The prompt has")
        token_ids = self.checked_token_ids("prompt_token_ids", prompt.token_ids)
        tokenizer = self._tokenizer
        if tokenizer is None or self._is_expanded(token_ids, media):
            return self._with_tiles(token_ids, prompt.text, self._tile_all(media, settings))
        special = self._special_for(media).values()
        self._check_placeholders(media, lambda token: token_ids.count(self._id_of(token)))
        tiled = self._tile_all(media, settings)
        marks = {self._id_of(each.placeholder) for each in special}
        if "video" in tiled and isinstance(settings.sampling, TimedByText):
            marks |= set(map(self._id_of, self._special["video"].tokens))
        # Only those, and the white space that an expansion may merge with, are tokenized again.
        adds_space, left, expanded = isinstance(settings.cutting, PanAndScan), _queues(tiled), []
        for is_marked, ids in groupby(
            token_ids,
            lambda id: id in marks or (adds_space and tokenizer.pieces.text(id).isspace()),
        ):
            run = list(ids)
            if is_marked and not marks.isdisjoint(run):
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

    def _required_tokens(self, kind: Kind) -> ImageTokens:
        if kind not in self._special:
            raise RequestError(
                f"The tokenizer lacks the special tokens with which this model marks {kind}s. "
                "Start with the model's own tokenizer."
            )
        return self._special[kind]

    def _special_for(self, media: Sequence[Any]) -> dict[Kind, ImageTokens]:
        return self._special | {kind: self._required_tokens(kind) for kind in map(kind_of, media)}

    def _id_of(self, token: str) -> int:
        assert self._tokenizer is not None
        return self._tokenizer.encode(token, add_special_tokens=False)[0]

    def _is_expanded(self, ids: list[int], media: Sequence[Any]) -> bool:
        for kind, count in Counter(map(kind_of, media)).items():
            features, special = ids.count(self._feature_ids[kind]), self._special.get(kind)
            present = special and {each for each in special.tokens if self._id_of(each) in ids}
            if features > count or (special and special.is_expanded(present or set())):
                return True
        return False

    def _check_placeholders(self, media: Sequence[Any], count: Callable[[str], int]) -> None:
        given = Counter(map(kind_of, media))
        for kind, special in self._special.items():
            if (found := count(special.placeholder)) != given[kind]:
                raise RequestError(
                    f"The prompt has {found} {special.placeholder} placeholder(s) but "
                    f"{given[kind]} {kind}(s). Write one for each {kind}. In a chat the template "
                    "writes them, so leave them out of the text."
                )

    def _tile_all(self, media: Sequence[Any], settings: ImageConfig) -> Tiled:
        tiled: Tiled = {}
        counts, deadline = Counter(map(kind_of, media)), time.monotonic() + MAX_SECONDS
        least = self._vision.tokens_per_tile if isinstance(self._vision, SquareTower) else 1
        tokens, size = least * len(media), 0  # the least that they come to, as far as is known

        def check_room(more_tokens: int = 0, more_bytes: int = 0) -> None:
            self._check_room(tokens + more_tokens, "The images take at least")
            if size + more_bytes > MAX_TILE_BYTES:
                raise RequestError(
                    f"The resized images take over {MAX_TILE_BYTES} bytes, the limit. Send fewer, "
                    "or bound them with mm_processor_kwargs."
                )

        for item in media:
            check_room()
            done = tiled.setdefault(kind := kind_of(item), [])
            try:
                if isinstance(item, str | Video) and time.monotonic() > deadline:
                    raise RequestError(
                        f"The images before it took over {MAX_SECONDS:g} s to read. Send fewer, or "
                        "send the images themselves."
                    )
                tokens -= least
                done.append(self._tile(item, settings, check_room))
            except RequestError as error:
                name = f"{kind.capitalize()} {len(done) + 1} of {counts[kind]}"
                raise RequestError(f"{name}: {error}") from None
            tokens += sum(tile.num_features for tile in done[-1].tiles)
            size += sum(len(tile.pixels) for tile in done[-1].tiles)
        check_room()
        return tiled

    def _tile(
        self, item: Any, settings: ImageConfig, check_room: Callable[[int, int], None]
    ) -> TiledImage:
        given = item.source if (is_video := isinstance(item, Video)) else item
        if isinstance(given, str | os.PathLike):
            given = self.urls.read(given, limits.MAX_VIDEO_BYTES if is_video else limits.MAX_BYTES)
        if not is_video:
            with self._decoding:
                return tile_image(decode(given), settings, self._vision)
        assert isinstance(self._vision, PackedTower)
        with self._decoding_videos:
            return tile_video(given, settings, self._vision, check_room)

    def _expanded(self, text: str, left: dict[Kind, deque[TiledImage]]) -> str:
        """Expand each placeholder in the text, taking its image or video from `left`."""
        kinds = {self._special[kind].placeholder: kind for kind in left}
        if "video" in left and isinstance(self._images.sampling, TimedByText):
            # Each tile gets its own start and end, in the place of the template's.
            text = text.replace(self._special["video"].in_chat, self._special["video"].placeholder)

        def expand(found: re.Match[str]) -> str:
            return self._special[kinds[found[0]]].expand(left[kinds[found[0]]].popleft())

        return re.sub("|".join(map(re.escape, kinds)), expand, text) if kinds else text

    def _with_tiles(self, token_ids: list[int], text: str | None, tiled: Tiled) -> Prompt:
        placed = []
        for kind, each in tiled.items():
            feature, tiles = self._feature_ids[kind], [tile for one in each for tile in one.tiles]
            found = [position for position, id in enumerate(token_ids) if id == feature]
            left, fits = iter(found), len(found) == sum(tile.num_features for tile in tiles)
            for tile in tiles if fits else ():
                own = list(islice(left, tile.num_features))
                placed.append(tile := replace(tile, start=own[0]))
                fits &= own == [at for at, _ in tile.features_in(tile.start, tile.end)]
            if not fits:
                lengths = " or ".join(map(str, sorted({tile.num_features for tile in tiles})[:8]))
                raise RequestError(
                    f"The {kind}s make {len(tiles)} tile(s), each of which needs a run of "
                    f"{lengths} tokens of id {feature}, but the prompt has {len(found)} such "
                    f"tokens. Pass the ids that transformers' processor gives for these {kind}s "
                    f"or, unless with --skip-tokenizer-init, one placeholder for each {kind}."
                )
        return Prompt(token_ids, text, sorted(placed, key=lambda tile: tile.start))

    def _check_room(self, tokens: int, subject: str) -> None:
        if tokens >= self.max_model_len:
            raise RequestError(
                f"{subject} {tokens} tokens, but max_model_len is {self.max_model_len}. Send "
                "less, or raise --max-model-len."
            )


def _queues(tiled: Tiled) -> dict[Kind, deque[TiledImage]]:
    return {kind: deque(each) for kind, each in tiled.items()}
