"""Times the first rank's share of a model that needs several GPUs, on one, with no collectives."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import floor
from benchmarks.engines import Jaxllm
from benchmarks.measure import run_workload, timed
from benchmarks.mixer_costs import MixerCosts
from benchmarks.workloads import CONFIG_ONLY, SETTINGS, WORKLOADS, Workload
from jaxllm.config.options import EngineOptions
from jaxllm.models.decoder import Model
from jaxllm.models.resolve import resolve
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis, Layout, bytes_per_device
from jaxllm.parallel.weight import named_weights
from jaxllm.runtime.devices.layouts import choose_layout
from pallas_kernels.moe import route

TEXT_ONLY = {"limit_mm_per_prompt": {"image": 0}}


@contextmanager
def as_first_of(ranks: int) -> Iterator[None]:
    """Makes an engine on one device hold and compute what the first of `ranks` would."""
    everyone: Any = jax.sharding.AbstractMesh((ranks,), (mesh.TENSOR,))

    class Share(Layout):
        def indices(self, axis: Axis) -> np.ndarray:
            return Layout.indices(replace(self, mesh=everyone), axis)[:1]

    with (
        patch("jaxllm.runtime.devices.layouts.Layout", Share),
        patch.object(mesh, "is_split", lambda: True),
        patch("jaxllm.runtime.compile.programs.MAX_CONCURRENT_TOKENS", 0),  # as with collectives
        patch.object(mesh, "gather_columns", _repeated(mesh.gather_columns, ranks)),
        patch.dict(os.environ, JAXLLM_DISABLE_COMPILE_CACHE="1"),  # its key misses these patches
    ):
        yield


def _repeated(gather: Any, ranks: int) -> Any:
    """Repeats this rank's logits to the vocabulary's size.

    The sampler reads a whole vocabulary, and its greedy token is one that this rank embeds.
    """
    return lambda x: jnp.tile(gather(x), (1, ranks))


def experts_hit(settings: dict[str, Any], vocabulary: int, work: Workload) -> float:
    """Counts this rank's experts that a layer of a decode step uses, in an engine of its own."""
    counts = []

    def note(held: int, chosen: np.ndarray, positions: np.ndarray) -> None:
        if (decoding := positions >= work.inputs[0]).sum() == len(work.inputs):
            counts.append((np.unique(chosen[decoding]) < held).sum())

    def counted(
        logits: jax.Array, positions: jax.Array, routing: Any, *rest: Any, **more: Any
    ) -> Any:
        chosen = jax.lax.top_k(logits, routing.choices)[1]
        jax.debug.callback(partial(note, routing.held), chosen, positions)
        return route(logits, positions, routing, *rest, **more)

    jax.clear_caches()  # or the blocks would not be traced again
    settings = settings | {"enforce_eager": True}
    with patch("jaxllm.layers.moe.route", counted), closing(Jaxllm(settings)) as llm:
        run_workload(llm, vocabulary, work)
    return float(np.mean(counts))


def bytes_read(layout: Layout, work: Workload, hit: float) -> float:
    """Returns the bytes of weights, keys and values that an average decode step reads."""
    model, read = layout.model, 0.0
    for weight, names in named_weights(Model(layout)):
        if Axis.EXPERTS in weight.sources[0].axes:
            read += bytes_per_device(weight) * hit / layout.local_size(Axis.EXPERTS)
        elif "embed_tokens" not in names[0] or model.tie_word_embeddings:
            read += bytes_per_device(weight)
    positions = np.array(work.inputs) + work.outputs[0] // 2
    mixers = MixerCosts(layout, layout.local_size)
    return read + mixers.key_bytes(positions) + len(positions) * mixers.state_bytes_on_a_device


def measure(model: str, ranks: int, engine: dict[str, Any], work: Workload) -> dict[str, Any]:
    length = {"max_model_len": work.inputs[0] + work.outputs[0]}
    settings: dict[str, Any] = SETTINGS | CONFIG_ONLY | TEXT_ONLY | length | engine
    settings["model"] = model
    with as_first_of(ranks):
        layout = choose_layout(resolve(EngineOptions.from_arguments(**settings)))
        vocabulary = layout.local_size(Axis.VOCAB)  # another rank's token would embed as zeros
        with closing(Jaxllm(settings)) as llm:
            seconds = partial(timed, partial(run_workload, llm, vocabulary))
            step = (seconds(work) - seconds(work.answering(1))) / (work.outputs[0] - 1)
            packed = sum(x.nbytes for x in jax.live_arrays() if (x.dtype, x.ndim) == (jnp.int16, 1))
        hit = experts_hit(settings, vocabulary, work) if layout.model.moe else 0.0
    read = bytes_read(layout, work, hit)
    bandwidth = floor.measure_ceilings(layout.dtype).bytes_per_s
    least = read / bandwidth
    return {
        "device": layout.mesh.devices.flat[0].device_kind,
        "decode_ms_per_step": 1e3 * step,
        "floor_ms": 1e3 * least,
        "times_the_floor": step / least,
        "bytes_read": read,
        "packed_floor_ms": 1e3 * (read - packed / 3) / bandwidth,
        "experts_hit": hit,
        "collectives_left_out": 2 * layout.model.num_layers + 2,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rank", description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--ranks", type=int, default=8, help="the tensor parallel size")
    parser.add_argument("--engine", default="{}", help="more arguments of LLM, as JSON")
    args = parser.parse_args()
    work = WORKLOADS["batch32"]
    print(json.dumps(measure(args.model, args.ranks, json.loads(args.engine), work)))


if __name__ == "__main__":
    main()
