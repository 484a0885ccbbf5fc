"""The special tokens and words with which each family writes an image into a prompt."""

from dataclasses import dataclass

from jaxllm.config.images import Cutting, PanAndScan
from jaxllm.config.vision import VisionConfig
from jaxllm.frontend.images.tiles import TiledImage
from jaxllm.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class Gemma3ImageTokens:
    feature: str
    placeholder: str
    end: str

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.feature, self.placeholder, self.end

    def expand(self, image: TiledImage, tokens_per_tile: int) -> str:
        tile = f"\n\n{self.placeholder}{self.feature * tokens_per_tile}{self.end}\n\n"
        if len(image.tiles) == 1:
            return tile
        # The model was trained with these words.
        crops = " ".join([tile] * (len(image.tiles) - 1))
        return (
            f"Here is the original image {tile} and here are some crops to help you see better "
            + crops
        )


@dataclass(frozen=True)
class Llama4ImageTokens:
    feature: str
    placeholder = "<|image|>"
    start = "<|image_start|>"
    end = "<|image_end|>"
    next_column = "<|tile_x_separator|>"
    next_row = "<|tile_y_separator|>"

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.feature, self.placeholder, self.start, self.end, self.next_column, self.next_row

    def expand(self, image: TiledImage, tokens_per_tile: int) -> str:
        tile = self.feature * tokens_per_tile
        row = self.next_column.join([tile] * image.columns) + self.next_row
        grid = row * ((len(image.tiles) - 1) // image.columns)
        return f"{self.start}{grid}{self.placeholder}{tile}{self.end}"


type ImageTokens = Gemma3ImageTokens | Llama4ImageTokens


def image_tokens_of(
    vision: VisionConfig, cutting: Cutting, tokenizer: Tokenizer
) -> ImageTokens | None:
    """Return the model's image tokens, or None if the tokenizer lacks any of them."""
    feature = tokenizer.pieces.text(vision.token_id)
    special: ImageTokens = Llama4ImageTokens(feature)
    if isinstance(cutting, PanAndScan):
        named = tokenizer.pretrained.special_tokens_map
        special = Gemma3ImageTokens(
            feature,
            placeholder=named.get("boi_token", "<start_of_image>"),
            end=named.get("eoi_token", "<end_of_image>"),
        )
    ids = [tokenizer.encode(token, add_special_tokens=False) for token in special.tokens]
    return special if ids[0] == [vision.token_id] and all(len(each) == 1 for each in ids) else None
