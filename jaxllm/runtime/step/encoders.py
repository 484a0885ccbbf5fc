"""Turns the tiles of a step into calls of the vision tower's programs, which fill their slots."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.config import tower as specs
from jaxllm.config.vision import PATCHES_PER_STEP, PackedTower, SquareTower
from jaxllm.layers.packed_tower import Patches, linear_axes
from jaxllm.layers.tower import tower_axes
from jaxllm.models.decoder import Model
from jaxllm.models.vision import Tower, WiredTower
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.step import metadata
from jaxllm.runtime.step.functions import State
from jaxllm.types.step import Encoding
from pallas_kernels.attention.dense.reference import QUERY_BLOCK

type Inputs = tuple[np.ndarray, np.ndarray]

# One token of a packed tower's input. Ranges are of tokens in that input.
_TOKEN = np.dtype(
    [
        ("feature", np.int32),  # the row that it fills, counted through all slots; -1 for padding
        ("place", np.int32, (2,)),  # its row and column
        ("grid", np.int32, (2,)),  # its tile's rows and columns
        ("tile", np.int32, (2,)),
        ("window", np.int32, (2,)),
    ]
)
_PADDING_TOKENS = 16  # so many attend to each other, which takes next to no time


class Encoder(Protocol):
    buckets: list[int]  # each has a program

    def encode(
        self, model: Model, state: State, places: jax.Array, pixels: jax.Array
    ) -> tuple[State, None]:
        """The program: run the tower, and put the features in their slots."""

    def idle_inputs(self, bucket: int) -> Inputs: ...

    def calls(self, encodings: Sequence[Encoding]) -> Iterator[tuple[int, Inputs]]:
        """Yield the bucket and the inputs of each call that these tiles take."""

    def activation_bytes(self, itemsize: int) -> int:
        """Return an upper bound on the largest program's activation memory."""


def encoder_for(layout: Layout) -> Encoder | None:
    vision = layout.model.vision if layout.is_first else None
    if isinstance(vision, SquareTower):
        return SquareEncoder(layout, vision)
    return PackedEncoder(layout, vision) if isinstance(vision, PackedTower) else None


class SquareEncoder:
    """A bucket is a count of tiles. They are never padded: several programs run instead."""

    def __init__(self, layout: Layout, vision: SquareTower) -> None:
        self._layout, self._vision = layout, vision
        together = layout.gpu is not None and not layout.batch_invariant  # to fill a GPU
        self.buckets = [1, *(n for n in (4, 16) if together and n * vision.num_patches <= 10_000)]

    @staticmethod
    def encode(
        model: Model, state: State, slots: jax.Array, pixels: jax.Array
    ) -> tuple[State, None]:
        assert isinstance(model.vision, Tower) and state.features is not None
        return state._replace(features=state.features.at[slots].set(model.vision(pixels))), None

    def idle_inputs(self, bucket: int) -> Inputs:
        side = self._vision.tile_size
        return np.zeros(bucket, np.int32), np.zeros((bucket, side, side, 3), np.uint8)

    def calls(self, encodings: Sequence[Encoding]) -> Iterator[tuple[int, Inputs]]:
        side = self._vision.tile_size
        while encodings:
            count = max(size for size in self.buckets if size <= len(encodings))
            some, encodings = encodings[:count], encodings[count:]
            pixels = np.frombuffer(b"".join(tile.pixels for tile, _ in some), np.uint8)
            slots = np.array([slot for _, [slot] in some], np.int32)
            yield count, (slots, pixels.reshape(count, side, side, 3))

    def activation_bytes(self, itemsize: int) -> int:
        layout, patches = self._layout, self._vision.num_patches
        pixels, hidden, heads, mlp = map(layout.local_size, tower_axes(self._vision))
        row = (4 * hidden + 8 * heads + 3 * mlp) * itemsize + 16 * pixels
        scores = 0 if layout.gpu else 3 * patches**2 * 4  # of one head
        widened = (itemsize > layout.dtype.itemsize) * (4 * heads + 2 * mlp) * hidden * itemsize
        return self.buckets[-1] * patches * row + scores + widened


class PackedEncoder:
    """A bucket is a count of tokens, to which tiles of any shapes are packed and padded."""

    def __init__(self, layout: Layout, vision: PackedTower) -> None:
        self._layout, self._vision = layout, vision
        # How many tokens several tiles may have together. The bucket would change their rounding.
        self._shared = 0 if layout.batch_invariant else PATCHES_PER_STEP // vision.merged**2
        self._shared = self._shared if layout.gpu else min(self._shared, vision.max_tile_tokens)
        largest = max(vision.max_tile_tokens, self._shared)
        # Attention skips padding, and above 4,096 tokens it is most of the work.
        sizes = [64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192]
        sizes = sizes if layout.gpu else [16, 64, 256, 512, 1024, 2048, 4096, 8192]
        self.buckets = [*(size for size in sizes if size < largest), largest]

    def encode(
        self, model: Model, state: State, words: jax.Array, pixels: jax.Array
    ) -> tuple[State, None]:
        assert isinstance(model.vision, WiredTower) and state.features is not None
        tokens, merged = metadata.unpack(words, _TOKEN), self._vision.merged
        within = jnp.array(list(np.ndindex(merged, merged)), jnp.int32)
        patches = Patches(
            (tokens["place"][:, None] * merged + within).reshape(-1, 2),
            jnp.repeat(tokens["grid"] * merged, merged**2, axis=0),
            *(jnp.repeat(tokens[f] * merged**2, merged**2, axis=0) for f in ("tile", "window")),
        )
        rows = state.features.reshape(-1, state.features.shape[-1])
        filled = jnp.where(tokens["feature"] < 0, len(rows), tokens["feature"])
        rows = rows.at[filled].set(model.vision.encode(pixels, patches), mode="drop")
        return state._replace(features=rows.reshape(state.features.shape)), None

    def idle_inputs(self, bucket: int) -> Inputs:
        return self._pack([], bucket)

    def calls(self, encodings: Sequence[Encoding]) -> Iterator[tuple[int, Inputs]]:
        batches: list[list[Encoding]] = []
        sizes: list[int] = []
        for encoding in encodings:
            if not batches or sizes[-1] + encoding.tile.num_features > self._shared:
                batches.append([])
                sizes.append(0)
            batches[-1].append(encoding)
            sizes[-1] += encoding.tile.num_features
        for batch, size in zip(batches, sizes, strict=True):
            bucket = next(each for each in self.buckets if each >= size)
            yield bucket, self._pack(batch, bucket)

    def _pack(self, encodings: Sequence[Encoding], bucket: int) -> Inputs:
        """Return the tokens' metadata, and their pixels: uint8 [bucket, frames, side, side * 3]."""
        vision, side, end = self._vision, self._vision.token_side, 0
        pixels = np.zeros((bucket, vision.frames, side, side * 3), np.uint8)
        tokens = np.zeros(bucket, _TOKEN)
        for tile, slots in encodings:
            start, end = end, end + tile.num_features
            rows, columns = np.divmod(np.arange(tile.num_features), tile.columns)
            size = vision.window or max(tile.rows, tile.columns)
            windows = rows // size * tile.columns + columns // size
            order = np.argsort(windows, kind="stable")  # which makes each window one range
            rows, columns, own = rows[order], columns[order], tokens[start:end]
            slot, offset = np.divmod(order, vision.slot_tokens)
            own["feature"] = np.array(slots)[slot] * vision.slot_tokens + offset
            own["place"], own["grid"] = np.stack([rows, columns], 1), (tile.rows, tile.columns)
            own["tile"], own["window"] = (start, end), start + _ranges(windows[order])
            frames = np.frombuffer(tile.pixels, np.uint8)
            frames = frames.reshape(-1, tile.rows, side, tile.columns, side * 3)
            pixels[start:end] = frames[:, rows, :, columns]  # an image fills every frame
        padding = tokens[end:]
        padding["feature"] = -1
        padding["tile"] = end + _ranges(np.arange(len(padding)) // _PADDING_TOKENS)
        padding["window"] = padding["tile"]
        return metadata.pack(tokens), pixels

    def activation_bytes(self, itemsize: int) -> int:
        layout, vision, tokens = self._layout, self._vision, self.buckets[-1]
        patches, pixels = tokens * vision.merged**2, 3 * vision.frames * vision.patch_size**2
        linears = [each for each in _leaves(vision.encoder) if isinstance(each, specs.Linear)]
        [first, *_] = linears
        # A merger's rows are tokens, so it is no wider for each patch than a block is.
        inner = max(
            layout.local_size(linear_axes(each)[1]) * each.fused
            for each in linears
            if each.inputs == first.outputs and each.sharded == "outputs"
        )
        outputs = 2 * (1 + vision.deep_stack) * layout.model.hidden_size
        own = patches * ((6 * first.outputs + 3 * inner) * itemsize + 8 * pixels)
        scores = 0 if layout.gpu else 4 * min(patches, QUERY_BLOCK) * patches * 4  # of one head
        widened = sum(each.inputs * each.outputs * each.fused for each in set(linears))
        widened *= 2 * itemsize * (itemsize > layout.dtype.itemsize)
        return own + tokens * outputs * itemsize + scores + widened


def _ranges(labels: np.ndarray) -> np.ndarray:
    """Return the start and the end of each label's run, [labels, 2], for sorted labels."""
    return np.stack([labels.searchsorted(labels), labels.searchsorted(labels, "right")], axis=1)


def _leaves(part: specs.Part | tuple[specs.Part, ...]) -> Iterator[specs.Part]:
    if isinstance(part, specs.Wiring | tuple):
        for each in part if isinstance(part, tuple) else part.parts.values():
            yield from _leaves(each)
    else:
        yield part
