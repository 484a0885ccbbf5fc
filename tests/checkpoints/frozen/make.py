"""Freezes today's format: `python -m tests.checkpoints.frozen.make`, once for each new version.

An archive holds `model`, from `jaxllm convert`, with an image and transformers' answer about it.
Every later release must load it, so it is never written again.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import torch
from transformers import AutoProcessor

from jaxllm.cli import main
from jaxllm.hub.manifest import FORMAT_VERSION
from tests import tiny_models
from tests.matching import log_softmax, reference_logits
from tests.models.test_images import Seeing
from tests.pictures import noise
from tests.tiny_fp8 import MAVERICK_IGNORED, alter_tensors, write_fp8

TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOWER | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 4}


def gemma3(folder):
    """In bfloat16, with a tied head and a KV cache's scales."""
    tiny_models._OUTER["gemma3"]["vision_config"] |= TOWER | {"intermediate_size": 12}
    tiny_models.write_checkpoint(folder, "gemma3", **TEXT, intermediate_size=12)
    alter_tensors(folder, lambda tensors: {name: one.bfloat16() for name, one in tensors.items()})
    model = tiny_models.reference_model(folder)
    scales = {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor(scale)
        for layer in (0, 1)
        for kind, scale in (("k", 2.0), ("v", 5.0))
    }
    return alter_tensors(folder, lambda _: scales), model


def llama4_vision(folder):
    """In float32, with routed experts in blocks of FP8."""
    widths = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 6)
    tiny_models._OUTER["llama4_vision"]["vision_config"] |= TOWER | widths
    tiny_models._OUTER["llama4_vision"]["vision_config"]["intermediate_size"] = 32
    mlps = {"intermediate_size": 12, "intermediate_size_mlp": 10, "num_local_experts": 3}
    source = tiny_models.write_checkpoint(folder / "source", "llama4_vision", **TEXT | mlps)
    return write_fp8(source, folder / "fp8", (4, 4), None, ignore=MAVERICK_IGNORED)[:2]


def freeze(write, scratch):
    source, model = write(scratch / "source")
    frozen, family = scratch / "frozen", write.__name__
    assert main(["convert", str(source), str(frozen / "model")]) == 0
    (image := noise(24, 24)).save(frozen / "image.png")
    prompt = f"What is {next(iter(tiny_models.IMAGE_TOKENS[family].values()))}?"
    inputs = AutoProcessor.from_pretrained(source)(text=prompt, images=image, return_tensors="pt")
    tokens, logprobs = [], []
    for _ in range(6):
        ids = inputs["input_ids"][0].tolist() + tokens
        row = log_softmax(reference_logits(Seeing(model, inputs), ids))[-1]
        tokens.append(int(row.argmax()))
        logprobs.append(row.max())
    expected = {"prompt": prompt, "token_ids": tokens, "logprobs": logprobs}
    (frozen / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(
        Path(__file__).with_name(f"v{FORMAT_VERSION}-{family}.tar.xz"), "x:xz"
    ) as tar:
        tar.add(frozen, ".")


if __name__ == "__main__":
    for write in (gemma3, llama4_vision):
        with tempfile.TemporaryDirectory() as scratch:
            freeze(write, Path(scratch))
