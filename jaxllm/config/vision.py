"""A vision tower's architecture. It sees each tile on its own."""

from dataclasses import dataclass
from typing import Any, Literal

from jaxllm.config.processors import Processor
from jaxllm.config.settings import Settings
from jaxllm.config.tower import Function, Wiring

# Far above any real tower, and low enough that a damaged file fails at once.
MAX_WIDTH = 1 << 16
MAX_COUNT = 1 << 10  # of layers and heads
MAX_TILE_SIZE = 1 << 12
MAX_PATCH_SIZE, MAX_MERGED = 256, 16

MAX_PATCHES = 65_536  # of one tile, which is as many as any published processor allows
# What one step may encode, unless one tile has more. Other requests wait so long for a token.
PATCHES_PER_STEP = 16_384

_FUNCTIONS: dict[str, Function] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}

type PixelLevels = tuple[tuple[float, ...], ...]

_MINUS_ONE_TO_ONE: PixelLevels = (tuple(level / 127.5 - 1 for level in range(256)),) * 3


@dataclass(frozen=True, kw_only=True)
class PixelShuffle:
    """One way from patches to tokens: neighbours side by side, then an MLP."""

    inner_width: int
    output_width: int


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """What all towers have in common."""

    patch_size: int
    merged: int  # patches along the side of one token
    token_id: int  # stands for an image's features in a prompt
    processor: Processor
    video_token_id: int | None = None
    frames: int = 1  # of a video, in each tile
    times_per_second: float = 0.0  # of a video, where M-RoPE's positions say when a frame is
    row_gap: int = 0  # the tokens of text between two rows of a tile
    # Beside its embedding, a token has so many features: one to add to each first layer's output.
    deep_stack: int = 0
    # The layers of the language model in which a tile's tokens all see each other.
    bidirectional: Literal["all", "local"] | None = None
    pixel_levels: PixelLevels = _MINUS_ONE_TO_ONE  # [3, 256]: the tower's input for each byte

    @property
    def token_side(self) -> int:
        """The pixels along the side of one token."""
        return self.patch_size * self.merged

    @property
    def max_tile_tokens(self) -> int:
        raise NotImplementedError

    @property
    def slot_tokens(self) -> int:
        """The features in one slot of the encoder cache."""
        raise NotImplementedError

    def sees_ahead(self, *, is_local: bool) -> bool:
        """Whether a tile's tokens see each other in such a layer."""
        return self.bidirectional == "all" or (is_local and self.bidirectional == "local")


@dataclass(frozen=True, kw_only=True)
class PackedTower(VisionConfig):
    """A tower for tiles of any shape, whose patches it takes end to end."""

    encoder: Wiring
    window: int | None = None  # the tokens along a side of the windows that some layers have
    max_side: int | None = None  # the tokens along a side that it has positions for
    token_limit: int = 0  # of a tile. It follows from the processor's settings.

    @property
    def max_tile_tokens(self) -> int:
        return self.token_limit

    @property
    def slot_tokens(self) -> int:
        return 16


@dataclass(frozen=True, kw_only=True)
class SquareTower(VisionConfig):
    """A tower for square tiles of one size."""

    tile_size: int  # pixels along a side
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    eps: float
    # Without `shuffle`, a token's patches are averaged.
    class_token: bool = False
    rope_base: float | None = None
    shuffle: PixelShuffle | None = None
    exact_gelu: bool = False

    @property
    def max_tile_tokens(self) -> int:
        return self.tokens_per_tile

    @property
    def slot_tokens(self) -> int:
        return self.tokens_per_tile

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


def tower_settings(config: Settings, defaults: dict[str, Any]) -> Settings:
    """Return `vision_config`, with defaults for the keys that it leaves out."""
    tower = config.section("vision_config")
    tower = tower.updated(defaults | tower.values)
    for key in ("num_channels", "in_channels"):
        if tower.count(key, 3, most=MAX_COUNT) != 3:
            raise tower.invalid(key, "3")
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


def read_head_dim(tower: Settings, heads_key: str) -> int:
    """Return the size of a head that RoPE turns on two axes."""
    width, heads = (
        tower.count("hidden_size", most=MAX_WIDTH),
        tower.count(heads_key, most=MAX_COUNT),
    )
    if width % (4 * heads):
        raise tower.invalid("hidden_size", "a multiple of 4 for each head, since RoPE has two axes")
    return width // heads


def read_rope_base(tower: Settings, default: float) -> float:
    base = tower.section("rope_parameters").get("rope_theta", tower.get("rope_theta"))
    return tower.updated({"rope_theta": base}).positive("rope_theta", default)


def read_function(settings: Settings, key: str, default: str | None = None) -> Function:
    if (name := settings.text(key, default)) not in _FUNCTIONS:
        raise settings.unsupported(
            f"the activation {name!r} ({key})", f"It runs {', '.join(_FUNCTIONS)}."
        )
    return _FUNCTIONS[name]


def read_token_id(config: Settings, default: int) -> int:
    key = "image_token_id" if config.get("image_token_id") is not None else "image_token_index"
    return config.count(key, default, least=0, most=1 << 24)
