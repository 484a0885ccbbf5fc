"""The `latency` case with one image after its prompt. It runs on jaxllm alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.engines import Engine
from benchmarks.figures import figures
from benchmarks.real_work import Client, Figures
from benchmarks.workloads import Workload, shrunk
from jaxllm.config.options import EngineOptions
from jaxllm.frontend.images.tiles import tile_image
from jaxllm.models.resolve import resolve

SIDE = 1024


def measure(
    engine: Engine,
    settings: dict[str, Any],
    timed: Callable[[Callable[[Workload], float], Workload], float],
    shrink: int,
) -> Figures:
    """Each request has a new prompt and a new image of noise, so no cache has either."""
    config = resolve(EngineOptions.from_arguments(**settings))
    if not (vision := config.model.vision) or not config.images:
        raise ValueError("The image case needs an engine that takes images.")
    client, side = Client(engine, "image", config.model.vocab_size, 1), shrunk(SIDE, shrink)
    rng = np.random.default_rng()

    def noise() -> Image.Image:
        return Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))

    features = sum(tile.num_features for tile in tile_image(noise(), config.images, vision).tiles)

    def run(work: Workload) -> float:
        text = [token for token in client.prompt(work.inputs[0]) if token != vision.token_id]
        prompt = text + [vision.token_id] * features
        return engine.generate([prompt], work.outputs, image=noise()).seconds

    yield from figures("latency", lambda work: timed(run, work), shrink).items()
    yield "image_tokens", features
