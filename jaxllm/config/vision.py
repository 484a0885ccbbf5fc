"""A vision tower's architecture. It sees square tiles of one size, each on its own."""

from dataclasses import dataclass

from jaxllm.config.settings import Settings

# Far above any real tower, and low enough that a damaged file fails at once.
MAX_WIDTH = 1 << 16
MAX_COUNT = 1 << 10  # of layers and heads
MAX_TILE_SIZE = 1 << 12

type PixelLevels = tuple[tuple[float, ...], ...]

_MINUS_ONE_TO_ONE: PixelLevels = (tuple(level / 127.5 - 1 for level in range(256)),) * 3


@dataclass(frozen=True, kw_only=True)
class PixelShuffle:
    """One way from patches to tokens: neighbours side by side, then an MLP."""

    inner_width: int
    output_width: int


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    tile_size: int  # pixels along a side
    patch_size: int
    merged: int  # patches along the side of one token
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    eps: float
    token_id: int  # stands for an image's features in a prompt
    # Without `shuffle`, a token's patches are averaged.
    class_token: bool = False
    rope_base: float | None = None
    shuffle: PixelShuffle | None = None
    exact_gelu: bool = False
    bidirectional: bool = False  # in the language model, a tile's tokens all see each other
    pixel_levels: PixelLevels = _MINUS_ONE_TO_ONE  # [3, 256]: the tower's input for each byte

    @property
    def grid(self) -> int:
        """The patches along a tile's side."""
        return self.tile_size // self.patch_size

    @property
    def num_patches(self) -> int:
        """The patches of a tile, with any class token."""
        return self.grid**2 + self.class_token

    @property
    def tokens_per_tile(self) -> int:
        return (self.grid // self.merged) ** 2

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


def tower_settings(config: Settings, defaults: dict[str, int]) -> Settings:
    """Return `vision_config`, with defaults for the keys that it leaves out."""
    tower = config.section("vision_config")
    tower = tower.updated(defaults | tower.values)
    if tower.count("num_channels", 3, most=MAX_COUNT) != 3:
        raise tower.invalid("num_channels", "3")
    return tower


def read_sizes(tower: Settings) -> dict[str, int]:
    tile_size = tower.count("image_size", most=MAX_TILE_SIZE)
    sizes = {
        "tile_size": tile_size,
        "patch_size": tower.count("patch_size", most=tile_size),
        "hidden_size": tower.count("hidden_size", most=MAX_WIDTH),
        "intermediate_size": tower.count("intermediate_size", most=MAX_WIDTH),
        "num_layers": tower.count("num_hidden_layers", most=MAX_COUNT),
        "num_heads": tower.count("num_attention_heads", most=MAX_COUNT),
    }
    if sizes["hidden_size"] % sizes["num_heads"]:
        raise tower.invalid("num_attention_heads", "a divisor of hidden_size")
    return sizes


def read_token_id(config: Settings, default: int) -> int:
    key = "image_token_id" if config.get("image_token_id") is not None else "image_token_index"
    return config.count(key, default, least=0, most=1 << 24)
