"""Gemma 3's configs leave most to defaults: ours against those of transformers."""

import json
import logging

import numpy as np
import pytest

from jaxllm import ConfigError
from jaxllm.layers.groups import count_arrays, group_layers
from jaxllm.runtime.devices.layouts import choose_dtype
from jaxllm.types.step import Capacity
from pallas_kernels.target import Gpu
from tests.layouts import config_of, layout_of


@pytest.mark.parametrize("size", ["1b", "4b", "27b"])
def test_real_configs_read_as_in_transformers(configs, size):
    import torch
    from transformers import AutoConfig, AutoModel

    folder = configs / f"gemma-3-{size}"
    ours, whole = config_of(folder).model, AutoConfig.from_pretrained(folder)
    config = whole.get_text_config()
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    rotary = type(model.rotary_emb)(config)
    assert (ours.vocab_size, ours.hidden_size) == model.embed_tokens.weight.shape
    assert ours.max_length == config.max_position_embeddings
    for layer, theirs, kind in zip(ours.layers, model.layers, config.layer_types, strict=True):
        attention = theirs.self_attn
        assert (layer.window and layer.window.size) == attention.sliding_window
        spec = layer.self_attn
        assert (spec.scale, spec.head_dim) == (attention.scaling, attention.head_dim)
        assert spec.num_heads * spec.head_dim == attention.q_proj.out_features
        assert spec.num_kv_heads * spec.head_dim == attention.k_proj.out_features
        expected = getattr(rotary, f"{kind}_inv_freq")
        np.testing.assert_allclose(spec.rope.frequencies, expected, rtol=1e-6)
    if size != "1b":
        assert (ours.vision.tokens_per_tile, ours.vision.num_patches) == (256, 4096)
        assert ours.vision.token_id == whole.image_token_id


def test_a_long_request_holds_under_a_quarter_of_full_attention(configs):
    model = config_of(configs / "gemma-3-27b").model
    groups = group_layers(model, model.max_length)
    limits = {"num_pages": 0, "max_num_seqs": 1, "max_num_batched_tokens": 1}
    capacity = Capacity(page_size=16, windows=tuple(group.window for group in groups), **limits)
    assert capacity.pages_for(32768) * 16 * count_arrays(groups) < 0.25 * 32768 * 62


def test_float16_gives_way_to_bfloat16_and_says_so(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        assert layout_of(tiny("gemma3_text"), dtype="float16").dtype == "bfloat16"
    assert "overflow float16" in caplog.text


def test_a_checkpoint_stored_in_float16_takes_the_devices_usual_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "dtype": "float16"}')
    config = config_of(tmp_path)
    assert [choose_dtype(config, gpu) for gpu in (None, Gpu(90, 132))] == ["float32", "bfloat16"]


def test_a_head_may_be_untied_outside_the_text_config(tmp_path):
    config = {"model_type": "gemma3", "text_config": {}, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not config_of(tmp_path).model.tie_word_embeddings


@pytest.mark.parametrize(
    "setting",
    [
        {"final_logit_softcapping": 30.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "relu"},
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, setting):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | setting))
    with pytest.raises(ConfigError, match=next(iter(setting))):
        config_of(tmp_path)
