"""The special tokens and words with which each family writes an image or a video into a prompt."""

from dataclasses import dataclass

from jaxllm.config.processors import LongestEdge, PanAndScan, PixelRange, Tiling, TokenBudget
from jaxllm.config.vision import VisionConfig
from jaxllm.frontend.images.tiles import TiledImage
from jaxllm.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImageTokens:
    feature: str  # each of a tile's tokens
    placeholder: str  # stands for the whole image, in a prompt that is not yet expanded
    start: str = ""
    end: str = ""

    @property
    def tokens(self) -> tuple[str, ...]:
        return tuple(token for token in vars(self).values() if token)

    @property
    def in_chat(self) -> str:
        """What a chat template writes for an image."""
        return self.placeholder

    def is_expanded(self, tokens: set[str]) -> bool:
        """Whether a prompt shows by these special tokens that its placeholders are expanded."""
        return (self.end if self.feature == self.placeholder else self.feature) in tokens

    def expand(self, image: TiledImage) -> str:
        [tile] = image.tiles
        return f"{self.start}{self.feature * tile.num_features}{self.end}"


@dataclass(frozen=True)
class Gemma3ImageTokens(ImageTokens):
    def expand(self, image: TiledImage) -> str:
        features = self.feature * image.tiles[0].num_features
        tile = f"\n\n{self.placeholder}{features}{self.end}\n\n"
        if len(image.tiles) == 1:
            return tile
        # The model was trained with these words.
        crops = " ".join([tile] * (len(image.tiles) - 1))
        return (
            f"Here is the original image {tile} and here are some crops to help you see better "
            + crops
        )


@dataclass(frozen=True)
class Llama4ImageTokens(ImageTokens):
    placeholder: str = "<|image|>"
    start: str = "<|image_start|>"
    end: str = "<|image_end|>"
    next_column: str = "<|tile_x_separator|>"
    next_row: str = "<|tile_y_separator|>"

    def expand(self, image: TiledImage) -> str:
        tile = self.feature * image.tiles[0].num_features
        row = self.next_column.join([tile] * image.columns) + self.next_row
        grid = row * ((len(image.tiles) - 1) // image.columns)
        return f"{self.start}{grid}{self.placeholder}{tile}{self.end}"


@dataclass(frozen=True)
class PixtralImageTokens(ImageTokens):
    end: str = "[IMG_END]"
    next_row: str = "[IMG_BREAK]"

    def expand(self, image: TiledImage) -> str:
        [tile] = image.tiles
        return self.next_row.join([self.feature * tile.columns] * tile.rows) + self.end


@dataclass(frozen=True)
class QwenTokens(ImageTokens):
    """For images or for videos. The template writes `start` and `end` around the placeholder."""

    start: str = "<|vision_start|>"
    end: str = "<|vision_end|>"

    @property
    def in_chat(self) -> str:
        return f"{self.start}{self.placeholder}{self.end}"

    def is_expanded(self, tokens: set[str]) -> bool:
        return False  # only their count shows it

    def expand(self, image: TiledImage) -> str:
        run = self.feature * image.tiles[0].num_features
        if not image.seconds:
            return run * len(image.tiles)
        return "".join(f"<{each:.1f} seconds>{self.start}{run}{self.end}" for each in image.seconds)


def tokens_for(token_id: int, vision: VisionConfig, tokenizer: Tokenizer) -> ImageTokens | None:
    """Return the tokens that go with this feature token, or None if the tokenizer lacks any."""
    feature, named = tokenizer.pieces.text(token_id), tokenizer.pretrained.special_tokens_map
    start, end = named.get("boi_token"), named.get("eoi_token")
    special = {
        PanAndScan: Gemma3ImageTokens(
            feature, start or "<start_of_image>", end=end or "<end_of_image>"
        ),
        Tiling: Llama4ImageTokens(feature),
        PixelRange: QwenTokens(feature, feature),
        LongestEdge: PixtralImageTokens(feature, feature),
        TokenBudget: ImageTokens(feature, feature, start or "<|image>", end or "<image|>"),
    }[type(vision.processor.cutting)]
    ids = [tokenizer.encode(token, add_special_tokens=False) for token in special.tokens]
    return special if ids[0] == [token_id] and all(len(each) == 1 for each in ids) else None
