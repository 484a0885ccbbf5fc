"""Towers for packed patches compile at their real widths, and fit the memory kept for them."""

import json

import pytest

from jaxllm.runtime.compile.inspection import inspect
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.planning.activations import activation_bytes
from jaxllm.runtime.step.encoders import encoder_for
from tests.gpu_targets import TARGETS, programs_for

pytest.importorskip("triton", reason="Triton is for Linux only")

TEXT = {"vocab_size": 4096, "hidden_size": 4096, "intermediate_size": 4096, "head_dim": 128}
TEXT |= {"num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN = {"depth": 4, "out_hidden_size": 4096}
_GEMMA = {"hidden_size": 1152, "intermediate_size": 4304, "head_dim": 72, "num_hidden_layers": 4}
_GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
TOWERS = {
    "qwen2_5_vl": _QWEN | {"hidden_size": 1280, "fullatt_block_indexes": [3]},
    "qwen3_vl": _QWEN | {"deepstack_visual_indexes": [0, 1, 2]},
    "mistral3": {"patch_size": 14, "image_size": 1540, "num_hidden_layers": 4},
    "gemma4": _GEMMA | {"use_clipped_linears": True},
}
GEMMA_TEXT = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "capability", "devices"),
    [
        *((family, 90, 1) for family in TOWERS),
        ("qwen3_vl", 80, 3),
        ("qwen2_5_vl", 89, 2),
        ("gemma4", 100, 2),
    ],
)
def test_the_largest_image_and_a_step_with_its_features_compile(
    tmp_path, family, capability, devices
):
    text = TEXT | (GEMMA_TEXT if family == "gemma4" else {})
    config = {"model_type": family, "text_config": text, "vision_config": TOWERS[family]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    programs = programs_for(tmp_path, capability, devices)
    tower, step = (
        inspect(programs.trace(name).lower().compile(xla_options(on_gpu=True)))
        for name in (f"encode_{programs.tile_buckets[-1]}", "forward_256")
    )
    assert "packed_tower_attention" in {kernel.name for kernel in tower.kernels}
    assert max(kernel.shared_bytes for kernel in tower.kernels) <= TARGETS[capability][1]
    assert tower.temporary_bytes <= encoder_for(programs.layout).activation_bytes(2)
    assert step.temporary_bytes <= activation_bytes(programs.layout, programs.capacity)
