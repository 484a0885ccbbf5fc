"""Every stored layout of experts and scales gives the devices the same numbers, or is refused."""

import shutil
from dataclasses import replace
from functools import cache

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints import load
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.dummy import DummyCheckpoint, dummy_weights
from jaxllm.models.decoder import Model
from jaxllm.parallel.weight import named_weights
from pallas_kernels.fp8 import Fp8
from tests.checkpoints.support import by_name, fuse, loaded, with_last
from tests.layouts import layout_of
from tests.tiny_fp8 import (
    USUALLY_IGNORED,
    alter_config,
    alter_tensors,
    renamed,
    to_native,
    write_fp8,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

ATTENTION, EXPERTS = "model.layers.1.self_attn", "model.layers.1.mlp.experts"
EXPERT = f"{EXPERTS}.5.up_proj"


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    @cache
    def write(family, *scheme, **settings):
        return write_fp8(tiny(family), tmp_path_factory.mktemp("fp8"), *scheme, **settings)

    return write


@pytest.fixture
def fp8(written, tmp_path):
    """A quantized checkpoint to alter, and one of its dequantized weights."""

    def copies(*arguments, **settings):
        source, model, _ = written(*arguments, **settings)
        folder, wide = (shutil.copytree(source, tmp_path / name) for name in ("fp8", "wide"))
        weights = {name: one for name, one in model.state_dict().items() if "_scale" not in name}
        alter_tensors(wide, lambda tensors: dict.fromkeys(tensors) | weights)
        alter_config(wide, lambda config: config.pop("quantization_config"))
        return folder, wide

    return copies


def shards(weight):
    """What each device would multiply by."""
    if not isinstance(weight, Fp8):
        return np.stack([shard.data for shard in weight.addressable_shards])
    values = shards(weight.values).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    *_, outputs, inputs = values.shape
    scales = shards(weight.scales).repeat(weight.rows, -2).repeat(weight.group or inputs, -1)
    return values * scales[..., :outputs, :inputs]


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(shards(ours[name]), shards(theirs[name]), name)


def in_fp8(weights):
    return {name for name, weight in weights.items() if isinstance(weight, Fp8)}


@pytest.mark.parametrize(
    ("weights", "size", "expert_parallel"),
    [("tensor", 2, False), ("channel", 3, True), ((32, 16), 3, False), ((24, 48), 8, True)],
)
def test_every_value_meets_its_own_scale(fp8, weights, size, expert_parallel):
    folder, wide = fp8("mixtral", weights, None)
    ours = loaded(folder, size, enable_expert_parallel=expert_parallel)
    assert len(in_fp8(ours)) == 8 and not ours[f"{EXPERTS}.down_proj.weight"].rounds_inputs
    assert_same(ours, loaded(wide, size, enable_expert_parallel=expert_parallel))


@pytest.mark.parametrize(
    ("width", "size", "rows", "group"),
    [(384, 1, 128, 128), (384, 2, 64, 64), (384, 8, 16, 16), (320, 1, 64, 128)],
)
def test_scales_cover_as_much_as_the_shards_allow(tiny, width, size, rows, group):
    native = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    overrides = {"intermediate_size": width, "quantization_config": native}
    model = Model(layout_of(tiny("mixtral"), tensor_parallel_size=size, hf_overrides=overrides))
    first, second = model.model.layers
    assert jax.tree.structure(first) == jax.tree.structure(second)  # so they are traced once
    gate_up, down = (
        getattr(first.mlp.experts, name).weight.get_value()
        for name in ("gate_up_proj", "down_proj")
    )
    assert (gate_up.rows, gate_up.group, down.rows, down.group) == (rows, 128, 128, group)


def test_a_static_input_scale_is_the_largest_of_the_parts_and_experts(fp8):
    folder, _ = fp8("mixtral", "tensor", "static")
    alter_tensors(folder, lambda _: {f"{EXPERT}.input_scale": torch.tensor(7.0)})
    weights = loaded(folder)
    assert weights[f"{EXPERTS}.gate_proj.weight"].input_scale.tolist() == [7]
    assert weights[f"{EXPERTS}.down_proj.weight"].input_scale.tolist() < [1]


@pytest.mark.parametrize(
    ("family", "weights", "scale"),
    [("mixtral", (8, 16), "_scale_inv"), ("scout", "channel", ".weight_scale")],
)
def test_fused_experts_equal_separate_ones(fp8, monkeypatch, family, weights, scale):
    monkeypatch.setattr("jaxllm.types.tensor.TRANSPOSED_ROWS", 7)
    folder, wide = fp8(family, weights, None)
    separate = loaded(wide, 3)
    alter_tensors(folder, fuse({"weight": "", "weight_scale": scale}, family == "scout"))
    alter_tensors(wide, fuse({"weight": ""}, family == "scout"))
    assert_same(loaded(folder, 3), separate)
    assert_same(loaded(wide, 3), separate)


def test_stacked_experts_may_have_one_scale_for_each_projection(fp8):
    folder, wide = fp8("mixtral", "tensor", None)
    alter_tensors(folder, fuse({"weight": "", "weight_scale": "_scale"}, inputs_first=False))
    assert_same(loaded(folder), loaded(wide))


def test_a_block_across_fused_projections_is_refused(fp8):
    folder, _ = fp8("mixtral", (32, 16), None)
    alter_tensors(folder, fuse({"weight": "", "weight_scale": "_scale_inv"}, inputs_first=False))
    with pytest.raises(ConfigError, match=r"gate_up_proj_scale_inv.*spans two projections"):
        loaded(folder)


@pytest.mark.parametrize(
    ("scheme", "devices", "options"),
    [(None, 1, {}), (None, 3, {}), (None, 3, {"quantization": "fp8"}), ("channel", 8, {})],
)
def test_a_matrix_that_is_sent_in_pieces_arrives_as_it_does_whole(
    tiny, fp8, monkeypatch, scheme, devices, options
):
    folder = fp8("llama", scheme, None)[0] if scheme else tiny()
    whole = loaded(folder, devices, **options)
    sizes, put = [], jax.device_put
    monkeypatch.setattr(load, "PIECE_BYTES", limit := 2500)  # pieces then straddle fused parts
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sizes.append(x.nbytes) or put(x, *to))
    jax.tree.map(np.testing.assert_array_equal, loaded(folder, devices, **options), whole)
    assert max(sizes) <= limit


def test_quantizing_on_load_holds_few_experts_at_a_time(tiny, fp8, monkeypatch):
    sizes, put = [], jax.device_put
    monkeypatch.setattr(load, "PIECE_BYTES", limit := 2 * 208 * 72 * 4)
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sizes.append(x.nbytes) or put(x, *to))
    ours = loaded(tiny("mixtral"), 2, quantization="fp8", enable_expert_parallel=True)
    assert max(sizes) == limit
    theirs = loaded(fp8("mixtral", "channel", None)[0], 2, enable_expert_parallel=True)
    assert in_fp8(ours) == in_fp8(theirs)
    for name in (f"{EXPERTS}.gate_proj.weight", f"{EXPERTS}.down_proj.weight"):
        np.testing.assert_allclose(ours[name].scales, theirs[name].scales, rtol=1e-6)
        # A division that differs in its last bit can round the other way.
        assert (shards(ours[name].values) != shards(theirs[name].values)).mean() < 1e-4


@pytest.mark.parametrize(
    "exempt",
    [
        ["lm_head", *(f"{ATTENTION}.{part}_proj" for part in "qkvo")],
        ["lm_head", "gate", *(f"1.self_attn.{part}_proj" for part in "qkvo")],
        [r"re:.*\.1\.self_attn"],
        [],  # the stored types decide
    ],
)
def test_exempt_layers_keep_their_stored_type(fp8, exempt):
    folder, wide = fp8("mixtral", ignore=(*USUALLY_IGNORED, f"re:{ATTENTION}"))
    alter_config(folder, lambda config: config["quantization_config"].update(ignore=exempt))
    weights = loaded(folder)
    assert len(in_fp8(weights)) == 6
    assert not any(
        word in name for name in in_fp8(weights) for word in (ATTENTION, "head", "router")
    )
    assert_same(weights, loaded(wide))
    if exempt:  # `plan` sees only the config
        assert planned_in_fp8(folder) == in_fp8(weights)


def planned_in_fp8(folder):
    planned = named_weights(Model(layout_of(folder)))
    return in_fp8({names[0]: one.get_value() for one, names in planned})


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["full", "short", "pattern"])
def test_an_exempt_tower_router_head_and_attention_stay_dense_however_named(fp8, spelling):
    patterns = (*USUALLY_IGNORED, f"re:.*{ATTENTION}")
    folder, wide = fp8("llama4_vision", ignore=patterns)

    def respell(config):
        full = config["quantization_config"]["ignore"]  # the library writes out each module
        assert all(any(part in name for name in full) for part in ("vision", "lm_head", ATTENTION))
        full += [f"language_model.model.layers.{layer}.feed_forward.router" for layer in (1, 3)]
        short = ["vision_model", "multi_modal_projector", "lm_head", "router"]
        short += [f"1.self_attn.{part}_proj" for part in "qkvo"]
        spellings = {"full": full, "short": short, "pattern": patterns}
        config["quantization_config"]["ignore"] = spellings[spelling]

    alter_config(folder, respell)
    weights, exempt = loaded(folder), ("vision", "modal", "router", "head", ATTENTION)
    assert in_fp8(weights) and not any(word in name for name in in_fp8(weights) for word in exempt)
    assert planned_in_fp8(folder) == in_fp8(weights)
    assert_same(weights, loaded(wide))


def test_what_cannot_run_in_fp8_is_widened_exactly(fp8, messages):
    ignore = ("re:.*vision", "re:.*modal", r"re:.*1.*experts.3.down")
    folder, wide = fp8("llama4", "channel", None, ignore=ignore)
    weights = loaded(folder, 2)
    assert len(messages("lm_head.weight")) == len(messages("vision tower")) == 1
    widened = {
        "lm_head",
        f"{EXPERTS}.down_proj",
        "model.layers.1.mlp.router",
    }
    assert not in_fp8(weights) & {f"{module}.weight" for module in widened}
    assert f"{EXPERTS}.gate_proj.weight" in in_fp8(weights)
    assert_same(weights, loaded(wide, 2))


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({"k_scale": 2, "v_scale": 5}, [2, 5]),
        ({"k_proj.k_scale": 2, "v_proj.v_scale": 5}, [2, 5]),
        ({"kv_scale": 3}, [3, 3]),
        ({"v_scale": 5}, [1, 5]),
        ({}, [1, 1]),
    ],
)
def test_cache_scales_are_read_under_every_name(tiny, tmp_path, messages, stored, scales):
    tensors = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor([value], dtype=torch.bfloat16)
        for name, value in stored.items()
        for layer in (0, 1)
    }
    folder = alter_tensors(shutil.copytree(tiny(), tmp_path / "scaled"), lambda _: tensors)
    assert f"{ATTENTION}.cache_scales" not in loaded(folder)
    weights = loaded(folder, 2, kv_cache_dtype="fp8")
    assert shards(weights[f"{ATTENTION}.cache_scales"]).tolist() == [scales] * 2
    assert len(messages("taken as 1")) == (1 in scales)


def test_tensors_under_a_skipped_prefix_are_left_out_and_logged(fp8, messages):
    folder, _ = fp8("mixtral", "tensor", "static")
    model = layout_of(folder).model
    expected = ModelCheckpoint(folder, model).tensors.keys()
    extra = {"model.layers.2.enorm.weight", "model.layers.2.mlp.experts.5.up_proj.weight"}
    alter_tensors(folder, lambda tensors: dict.fromkeys(extra, tensors[f"{EXPERT}.weight"]))
    with pytest.raises(ConfigError, match=r"layers\.2\."):
        ModelCheckpoint(folder, model)
    skipping = replace(model, skipped_prefixes=("model.layers.2.",))
    assert ModelCheckpoint(folder, skipping).tensors.keys() == expected
    assert messages("Skipping the 2 tensors of model.layers.2,")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {f"{EXPERT}.weight_scale": None}, r"lacks '.*5\.w3\.weight_scale'.*5\.up_proj"),
        (lambda _: {f"{EXPERT}.input_scale": None}, r"lacks '.*5\.w3\.input_scale'"),
        (lambda _: {f"{EXPERT}.weight": None}, r"lacks '.*experts\.5\.w3\.weight'"),
        (lambda t: renamed(t, "7.up_proj.weight", "8.up_proj.weight"), r"experts\.8\.up_proj"),
        (lambda t: {f"{EXPERTS}.5.w3.weight": t[f"{EXPERT}.weight"]}, r"both .*5\.w3\.weight"),
        (
            lambda t: {f"{EXPERT}.weight": t[f"{EXPERT}.weight"][1:]},
            rf"{EXPERT}.weight .*\[103, 72\]",
        ),
        (
            lambda t: {f"{EXPERT}.weight": t[f"{EXPERT}.weight"].float()},
            f"holds '{EXPERT}.input_scale",
        ),
        (
            lambda t: {f"{EXPERT}.weight_scale": torch.ones(1, 104)},
            rf"{EXPERT}.weight_scale .*\[104, 1\]",
        ),
        (lambda t: {f"{EXPERT}.weight_scale": torch.tensor(1)}, f"{EXPERT}.weight_scale .*int64"),
        (with_last(f"{EXPERT}.weight_scale", -1), f"{EXPERT}.weight_scale .* holds -1"),
        (with_last(f"{EXPERT}.weight_scale", np.inf), f"{EXPERT}.weight_scale .* holds inf"),
        (with_last(f"{EXPERT}.weight", np.nan), f"{EXPERT}.weight .* holds NaN"),
        (with_last(f"{ATTENTION}.o_proj.weight", -np.nan), "o_proj.weight .* holds NaN"),
        (with_last(f"{ATTENTION}.o_proj.input_scale", 0), "o_proj.input_scale .* holds 0"),
        (lambda _: {f"{ATTENTION}.k_scale": torch.tensor(np.nan)}, "k_scale .* holds nan"),
        (lambda _: {f"{ATTENTION}.v_scale": torch.ones(2)}, r"v_scale .* shape \[2\]"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(fp8, change, message):
    folder, _ = fp8("mixtral", "tensor", "static")
    with pytest.raises(ConfigError, match=message):
        loaded(alter_tensors(folder, change), kv_cache_dtype="fp8")


def test_a_missing_scale_is_refused_before_anything_compiles(fp8, monkeypatch):
    monkeypatch.setattr("jaxllm.runtime.start.Compiler", lambda *_, **__: pytest.fail("compiled"))
    folder, _ = fp8("mixtral", (32, 16), None)
    to_native(folder, weight_block_size=[32, 16])
    alter_tensors(folder, lambda _: {f"{ATTENTION}.k_proj.weight_scale_inv": None})
    with pytest.raises(ConfigError, match=f"lacks '{ATTENTION}.k_proj.weight_scale_inv'"):
        LLM(folder)
    alter_config(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(ConfigError, match=r"stored in FP8.*no quantization_config"):
        LLM(folder, quantization="fp8")


def test_dummy_fp8_weights_are_like_real_ones(written):
    folder = written("mixtral", "tensor", "static").folder
    unpadded = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    layout = layout_of(folder, kv_cache_dtype="fp8", **unpadded)
    model = Model(layout)
    weights = by_name(model, dummy_weights(model, layout, 0))
    assert weights[f"{ATTENTION}.cache_scales"].tolist() == [1, 1]
    experts = weights[f"{EXPERTS}.gate_proj.weight"]
    assert shards(experts).std() == pytest.approx(0.02, rel=0.02)
    assert abs(shards(experts).mean()) < 2e-4
    assert np.abs(shards(experts.values).view(ml_dtypes.float8_e4m3fn).astype(float)).max() > 400
    correlations = np.corrcoef(shards(experts).reshape(16, -1))  # of experts and of devices
    assert np.abs(correlations - np.eye(16)).max() < 0.05


def test_the_reference_decodes_the_dummy_fp8_weights_that_devices_draw(written):
    layout = layout_of(written("mixtral", "tensor", "static").folder)
    model, stored = Model(layout), DummyCheckpoint(layout.model, 0)
    name = f"{EXPERTS}.down_proj.weight"
    drawn = by_name(model, dummy_weights(model, layout, 0))[name]
    np.testing.assert_allclose(shards(drawn)[0], stored.tensors[name].read(), rtol=1e-6)
    assert drawn.input_scale.item() == pytest.approx(stored.input_scales[name])
