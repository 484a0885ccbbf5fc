"""Dummy weights are one model, however it is laid out."""

import numpy as np
import pytest

from jaxllm.checkpoints.dummy import DummyCheckpoint, dummy_weights
from jaxllm.checkpoints.load import load_weights
from jaxllm.models.decoder import Model
from tests.layouts import layout_of


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"tensor_parallel_size": 5}),  # heads are copied, and every width is padded
        pytest.param("gpt_oss", {"tensor_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_moe",
            {"tensor_parallel_size": 4, "enable_expert_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_devices_draw_what_the_loader_would_give_them(tiny, family, options):
    layout = layout_of(tiny(family), dtype="float32", **options)
    model = Model(layout)
    loaded = load_weights(DummyCheckpoint(layout.model, 3), model, layout)
    for drawn, expected in zip(dummy_weights(model, layout, 3), loaded, strict=True):
        assert drawn.sharding == expected.sharding
        np.testing.assert_allclose(drawn, expected, rtol=1e-5)


def test_seeds_and_names_give_unrelated_values(tiny):
    model = layout_of(tiny("qwen2")).model
    rows = [
        DummyCheckpoint(model, seed).tensors[f"model.layers.{layer}.mlp.{name}.weight"].read()
        for seed in (0, -1)
        for layer in (0, 1)
        for name in ("gate_proj", "up_proj")
    ]
    assert np.abs(np.corrcoef(np.reshape(rows, (8, -1))) - np.eye(8)).max() < 0.05
