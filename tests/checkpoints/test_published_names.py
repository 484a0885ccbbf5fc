"""Checkpoints with the published models' configs, tensor names and shapes, and no data.

The names are written out here, since a tiny checkpoint has whichever ones transformers now writes.
They follow what public repositories quote of those checkpoints, not the hub's index files.
"""

import json
import math
import os
import shutil

import pytest

from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import check_tensors
from jaxllm.models.decoder import Model
from tests.configs.models import MODELS
from tests.layouts import layout_of


def weights(**shapes):
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def mlp(hidden, inner):
    return weights(gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner))


def attention(hidden, queries, keys):
    inputs = weights(q_proj=(queries, hidden), k_proj=(keys, hidden), v_proj=(keys, hidden))
    return inputs | weights(o_proj=(hidden, queries))


def phi(hidden, fused, inner):
    return (
        weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
        | under("self_attn", weights(qkv_proj=(fused, hidden), o_proj=(hidden, hidden)))
        | under("mlp", weights(gate_up_proj=(2 * inner, hidden), down_proj=(hidden, inner)))
    )


def olmo(hidden, keys, inner):
    return (
        weights(post_attention_layernorm=(hidden,), post_feedforward_layernorm=(hidden,))
        | under("self_attn", attention(hidden, hidden, keys))
        | under("self_attn", weights(q_norm=(hidden,), k_norm=(keys,)))
        | under("mlp", mlp(hidden, inner))
    )


def glm_air():
    """Return 47 layers: a dense one, 45 with experts, and one that predicts a further token."""
    biases = {"q_proj.bias": (12288,), "k_proj.bias": (1024,), "v_proj.bias": (1024,)}
    common = weights(input_layernorm=(4096,), post_attention_layernorm=(4096,))
    common |= under("self_attn", attention(4096, 12288, 1024) | biases)
    sparse = common | {"mlp.gate.weight": (128, 4096), "mlp.gate.e_score_correction_bias": (128,)}
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(128))):
        sparse |= under(f"mlp.{expert}", mlp(4096, 1408))
    drafting = sparse | weights(enorm=(4096,), hnorm=(4096,), eh_proj=(4096, 8192))
    drafting |= weights(embed_tokens=(151552, 4096))
    drafting |= under("shared_head", weights(norm=(4096,), head=(151552, 4096)))
    return [common | under("mlp", mlp(4096, 10944)), *[sparse] * 45, drafting]


LAYERS = {
    "phi-3-mini-4k": [phi(3072, 9216, 8192)] * 32,
    "phi-4-mini": [phi(3072, 5120, 8192)] * 32,
    "phi-4": [phi(5120, 7680, 17920)] * 40,
    "olmo-2-1b": [olmo(2048, 2048, 8192)] * 16,
    "olmo-3-32b": [olmo(5120, 1024, 27648)] * 64,
    "glm-4.5-air": glm_air(),
}


def write_sparse(file, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, size = ("F32", 4) if name.endswith("correction_bias") else ("BF16", 2)
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)


@pytest.mark.parametrize("name", LAYERS)
def test_a_published_checkpoint_holds_exactly_the_models_tensors(configs, tmp_path, caplog, name):
    config, file = MODELS[name], tmp_path / "model.safetensors"
    table = (config["vocab_size"], config["hidden_size"])
    shapes = under("model", weights(embed_tokens=table, norm=table[1:]))
    shapes |= {} if config["tie_word_embeddings"] else weights(lm_head=table)
    for index, layer in enumerate(LAYERS[name]):
        shapes |= under(f"model.layers.{index}", layer)
    shutil.copy(configs / name / "config.json", tmp_path)
    layout = layout_of(tmp_path, dtype="bfloat16")
    write_sparse(file, shapes)
    try:
        check_tensors(ModelCheckpoint(tmp_path, layout.model), Model(layout), layout)
    finally:
        file.unlink()  # whatever copies the folder would fill the holes
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
