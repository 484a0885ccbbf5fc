"""How fast a dense model's safetensors are loaded from the page cache."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.load import load_weights
from jaxllm.config.options import EngineOptions
from jaxllm.models.decoder import Model
from jaxllm.models.resolve import resolve
from jaxllm.parallel.weight import named_weights
from jaxllm.runtime.devices.absent import abstract_layout
from jaxllm.runtime.devices.layouts import choose_layout


def write_weights(folder: Path) -> int:
    """Writes random safetensors, and returns their size in bytes."""
    layout = abstract_layout(resolve(EngineOptions(model=str(folder))), None)
    if layout.model.moe or layout.model.vision or layout.model.quantization:
        sys.exit("This needs a model with no experts, images or quantization.")
    pool = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(bfloat16)
    tensors = {
        name: np.resize(pool, [*map(layout.size, source.axes)])
        for weight, names in named_weights(Model(layout))
        for source, name in zip(weight.sources, names, strict=True)
    }
    save_file(tensors, folder / "model.safetensors")
    return sum(tensor.nbytes for tensor in tensors.values())


def seconds_to_load(folder: Path) -> float:
    """Returns the time to load the weights from the file to the devices."""
    layout = choose_layout(resolve(EngineOptions(model=str(folder), dtype="bfloat16")))
    model, start = Model(layout), time.perf_counter()
    jax.block_until_ready([*load_weights(ModelCheckpoint(folder, layout.model), model, layout)])
    return time.perf_counter() - start


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(Path(model, "config.json"), name)
        size, seconds = write_weights(Path(name)), seconds_to_load(Path(name))
    print(f"{size:,} bytes in {seconds:.2f} s: {size / seconds / 1e9:.2f} GB/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
