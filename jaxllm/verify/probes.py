"""The prompts that a deployment is checked with."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxllm.config.engine import EngineConfig
from jaxllm.config.vision import SquareTower, VisionConfig
from jaxllm.types.errors import ConfigError
from jaxllm.types.requests import AdapterRef, Tile
from jaxllm.types.step import Capacity

MIN_PROMPT, SHORT_PROMPT, LONG_PROMPT = 4, 24, 96
# The last prompt of a batch outlasts the others, since a step of one token has kernels of its own.
NEW_TOKENS, MORE_ALONE = 5, 4
IMAGE_GRID = 5, 7  # in tokens, for a tower that takes any shape: its windows are then ragged

# Real text brings out what a trained model does, such as its few huge activations.
PROSE = (
    "The lighthouse stood on a rock two miles from the shore, and its keeper had not left it since "
    "March. Every evening he climbed 142 steps, wiped the lens and wrote the weather in a book.\n\n"
    "Q: What is 17 * 23?\nA: 391.\n\n"
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n\n"
    "La marée monte deux fois par jour. 今天的天气很好。 Why, then, is the sky blue?"
)


class Probe(NamedTuple):
    name: str
    token_ids: list[int]
    new_tokens: int = NEW_TOKENS
    adapter: AdapterRef | None = None
    tiles: Sequence[Tile] = ()


def check_room(length: int | None, most: int) -> int:
    """Return the longest prompt that a request of `most` tokens has room for."""
    if length is not None and length < MIN_PROMPT:
        raise ConfigError(f"--prompt-length must be at least {MIN_PROMPT}; got {length}.")
    room, needed = most - NEW_TOKENS - MORE_ALONE, length or MIN_PROMPT
    if room < needed:
        raise ConfigError(
            f"A prompt of {needed} tokens and {NEW_TOKENS + MORE_ALONE} new ones do not fit in "
            f"{most} tokens, the most that a request can have. "
            + ("Lower --prompt-length, or raise" if length else "Raise")
            + " --max-model-len or the size of the KV cache."
        )
    return room


def make_probes(
    config: EngineConfig,
    capacity: Capacity,
    prose: list[int] | None,
    adapters: Sequence[AdapterRef],
    length: int | None,
) -> tuple[list[list[Probe]], int]:
    """Return batches of prompts, and a step size that cuts the long prompt in two.

    `prose` is PROSE as tokens, if there is a tokenizer. `length` is that of the long prompt.
    """
    vocab_size, vision, rng = config.model.vocab_size, config.model.vision, np.random.default_rng(0)
    most = capacity.max_model_len or config.max_model_len
    if capacity.pages_for(most) > capacity.num_pages:
        most = capacity.num_tokens
    room = check_room(length, most)
    length, short = length or min(LONG_PROMPT, room), min(SHORT_PROMPT, room)
    # Past the prose, random tokens reach more experts than its repetition would.
    text = [token for token in prose or () if token < vocab_size]
    text += rng.integers(vocab_size, size=length + short).tolist()
    # From end to end, so that every device's shard of the embedding is read.
    spread = rng.permutation(np.linspace(0, vocab_size - 1, short).astype(int)).tolist()
    batches = [
        [
            Probe("the long prompt", text[:length]),
            Probe("the prompt that spans the vocabulary", spread),
            Probe("the short prompt", text[short // 2 : short]),
        ]
    ]
    if adapters:
        mixed = text[: short // 2] + spread[short // 2 :]
        adapted = [Probe(f"the adapter {each.name!r}", mixed, adapter=each) for each in adapters]
        batches.append([Probe("the prompt beside the adapters", mixed[::-2]), *adapted])
    step_tokens = 2 * length // 3
    if vision and len((image := _with_image(text[:MIN_PROMPT], vision, rng)).token_ids) <= room:
        batches.append([image])
        step_tokens = max(step_tokens, image.tiles[0].num_features * bool(vision.bidirectional))
    if config.pooling is not None:
        batches = [[probe._replace(new_tokens=1) for probe in batch] for batch in batches]
        step_tokens = length + 2 * short if capacity.whole_prompts else step_tokens
    for batch in batches if config.pooling is None else ():
        batch[-1] = batch[-1]._replace(new_tokens=NEW_TOKENS + MORE_ALONE)
    return batches, min(step_tokens, capacity.max_num_batched_tokens)


def _with_image(words: list[int], vision: VisionConfig, rng: np.random.Generator) -> Probe:
    """Return a prompt with one tile of noisy gradients, so that no two patches are alike."""
    rows, columns = IMAGE_GRID
    while rows * columns > vision.max_tile_tokens:
        rows, columns = max(1, rows - 1), columns - 1
    height, width = rows * vision.token_side, columns * vision.token_side
    if isinstance(vision, SquareTower):
        rows = columns = vision.grid // vision.merged
        height = width = vision.tile_size
    down, across = np.mgrid[:height, :width] / max(height, width)
    gradients = np.stack([down, across, (1 - down) * across], axis=-1)
    pixels = (190 * gradients + rng.integers(64, size=gradients.shape)).astype(np.uint8).tobytes()
    shape = {"rows": rows, "columns": columns, "row_gap": vision.row_gap}
    tile = Tile(
        start=len(words), key=hashlib.sha256(pixels).digest(), pixels=pixels, time=None, **shape
    )
    token_ids = [*words, *[0] * (tile.end - tile.start), *words]
    return Probe("the prompt with an image", token_ids, tiles=[tile])
