"""Random PEFT adapters on the seven linear layers, of the peer's rank and distribution."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.workloads import RANK
from jaxllm import LoRARequest
from jaxllm.config.model import ModelConfig
from jaxllm.quantization.interface import DUMMY_STD


def linear_shapes(model: ModelConfig) -> dict[str, tuple[int, int]]:
    """Returns the inputs and outputs of each linear layer in a block."""
    projections = model.layers[0].projections(model.hidden_size)
    return {each.name: (each.inputs, each.outputs) for each in projections if each.matrices == 1}


def write_adapter(root: Path, number: int, model: ModelConfig) -> LoRARequest:
    rng, shapes = np.random.default_rng(number), linear_shapes(model)
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight": (
            DUMMY_STD * rng.standard_normal(shape, np.float32)
        ).astype(ml_dtypes.bfloat16)
        for layer in range(model.num_layers)
        for name, (inputs, outputs) in shapes.items()
        for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folder = root / f"adapter-{number}"
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.split(".")[1] for name in shapes]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, number, str(folder))
