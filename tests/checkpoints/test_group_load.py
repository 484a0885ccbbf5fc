"""Integer and FP4 checkpoints give each device their dequantized numbers, or are refused."""

import json
import shutil
from functools import cache, partial

import jax
import numpy as np
import pytest
import torch

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints import load
from jaxllm.checkpoints.convert import convert
from jaxllm.checkpoints.dummy import DummyCheckpoint, dummy_weights
from jaxllm.checkpoints.views import unstack
from jaxllm.config.options import EngineOptions
from jaxllm.models.decoder import Model
from jaxllm.parallel.composite import Gathered
from jaxllm.parallel.sharding import PADDING, bytes_per_device
from jaxllm.parallel.weight import named_weights
from pallas_kernels.mixed_input import GroupQuantized, dequantize
from tests.checkpoints.support import fuse, loaded, opened, with_last
from tests.layouts import config_of, layout_of
from tests.tiny_fp8 import alter_config, alter_tensors, renamed
from tests.tiny_groups import FORMATS, integers, wide, write_compressed, write_modelopt, write_mxfp4

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
KEYS, EXPERT = f"{ATTENTION}.k_proj", f"{EXPERTS}.2.down_proj"
SMALL = {"num_hidden_layers": 1, "num_local_experts": 4}
QUICK = ("awq", "gptq-actorder", "nvfp4", "w8a8-static")
WRITERS = FORMATS | {"gpt-oss": write_mxfp4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    @cache
    def write(name, family="mixtral"):
        source = wide(tiny, "gpt_oss" if name == "gpt-oss" else family, **SMALL)
        return WRITERS[name](source, tmp_path_factory.mktemp(name))

    return write


@pytest.fixture
def copied(written, tmp_path):
    """A checkpoint to alter."""
    return lambda *which: shutil.copytree(written(*which).folder, tmp_path / "copy")


def matrices_of(model, name):
    """A transformers model's [experts, out, in] for a canonical name. A dense layer has one."""
    parent, own = name.removesuffix(".weight").rsplit(".", 1)
    if not parent.endswith("experts"):
        return model.get_parameter(name)[None].numpy()
    experts = model.get_submodule(parent)
    if isinstance(experts, torch.nn.ModuleList):
        return np.stack([getattr(expert, own).weight for expert in experts])
    if own == "down_proj":
        return experts.down_proj.mT.numpy()
    return experts.gate_up_proj.mT[:, int(own == "up_proj") :: 2].numpy()


def grouped(model, leaves):
    """Yield each group-quantized weight with its names, and its matrix on each device."""
    for weight, names in named_weights(jax.tree.unflatten(jax.tree.structure(model), [*leaves])):
        matrix = getattr(weight.get_value(), "weight", weight.get_value())
        if isinstance(matrix, GroupQuantized):
            ranks = range(len(matrix.words.addressable_shards))
            yield weight, names, [jax.tree.map(partial(on_device, rank), matrix) for rank in ranks]


def on_device(rank, array):
    return np.asarray(array.addressable_shards[rank].data)


def assert_devices_hold(expected, model, layout, leaves):
    """`expected(name)` is [experts, out, in]. Padding must be zero, except for an MLP's inputs."""
    count = 0
    for weight, names, shards in grouped(model, leaves):
        for rank, shard in enumerate(shards):
            *stacked, _, inputs = weight.sources[0].axes
            experts = layout.indices(stacked[0])[rank] if stacked else [0]
            columns = layout.indices(inputs)[rank] if shard.order is None else shard.order
            columns = np.broadcast_to(columns, (len(experts), shard.inputs))
            columns = np.where(columns < layout.size(inputs), columns, PADDING)
            parts = [
                np.pad(expected(name), [(0, 1)] * 3)[experts][:, layout.indices(axes[-2])[rank]]
                for (axes, _), name in zip(weight.sources, names, strict=True)
            ]
            theirs = np.take_along_axis(np.concatenate(parts, axis=1), columns[:, None], axis=2)
            ours = np.reshape(jax.jit(dequantize)(shard), theirs.shape)
            if inputs.unit is None:
                ours = ours * (columns != PADDING)[:, None]
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=names[0])
        count += len(names)
    assert count


def assert_loads(folder, dequantized, size=1, **options):
    checkpoint, model, layout = opened(folder, size, **options)
    leaves = load.load_weights(checkpoint, model, layout)
    assert_devices_hold(lambda name: matrices_of(dequantized, name), model, layout, leaves)
    for module in layout.model.quantization.modules:  # as `check` reads them
        decoded = [one.read() for one in unstack(checkpoint.tensors[f"{module}.weight"])]
        np.testing.assert_allclose(decoded, matrices_of(dequantized, f"{module}.weight"), rtol=1e-6)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in WRITERS])
def test_devices_that_cut_groups_hold_the_dequantized_weights(written, name):
    assert_loads(*written(name), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq-actorder", "gptq-v2-8bit", "modelopt", "gpt-oss"])
@pytest.mark.parametrize(("size", "expert_parallel"), [(1, False), (3, True), (8, False)])
def test_every_split_holds_the_dequantized_weights(
    written, monkeypatch, name, size, expert_parallel
):
    monkeypatch.setattr(load, "PIECE_BYTES", 7000)  # pieces then begin inside words
    assert_loads(*written(name), size, enable_expert_parallel=expert_parallel)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_converted_checkpoint_keeps_its_format_and_its_size(written, tmp_path, name):
    folder, dequantized = written(name)
    size = convert(EngineOptions(model=folder, skip_tokenizer_init=True), str(tmp_path / "out"))
    assert size < 1.2 * (folder / "model.safetensors").stat().st_size
    assert_loads(tmp_path / "out", dequantized, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq-actorder", "w4a16-asymmetric"])
def test_an_expert_may_store_its_gate_and_up_as_one_module(written, copied, name):
    def join(tensors):
        changed = {}
        for gate in filter(lambda name: ".gate_proj." in name, tensors):
            pair = [tensors[gate], tensors[up := gate.replace("gate_proj", "up_proj")]]
            both = torch.cat(pair, dim=0 if "weight_" in gate else -1)
            both = pair[0] * torch.tensor([2, 1]) if gate.endswith("shape") else both
            both = pair[0] if gate.endswith("g_idx") else both
            changed |= {gate: None, up: None, gate.replace("gate_proj", "gate_up_proj"): both}
        return changed

    assert_loads(alter_tensors(copied(name), join), written(name).dequantized, 3)


@pytest.mark.slow
def test_modelopt_may_stack_experts_with_their_inputs_first(tiny, tmp_path):
    def stack_global_scales(tensors):
        each = {name: one for name, one in tensors.items() if name.endswith(("_2", "input_scale"))}
        return {name: one.reshape(1, 1) for name, one in each.items() if ".experts." in name}

    source = wide(tiny, "scout", **SMALL)
    folder, _ = write_modelopt(source, tmp_path / "separate")
    stacked = alter_tensors(shutil.copytree(folder, tmp_path / "stacked"), stack_global_scales)
    kinds = {"weight": "", **{kind: f"_{kind}" for kind in ("weight_scale", "weight_scale_2")}}
    alter_tensors(stacked, fuse(kinds, inputs_first=True))
    jax.tree.map(np.testing.assert_array_equal, loaded(stacked, 3), loaded(folder, 3))


@pytest.mark.slow
def test_modelopt_may_mix_fp8_with_nvfp4(tiny, tmp_path):
    written = write_modelopt(wide(tiny, "mixtral", **SMALL), tmp_path, in_fp8=".*self_attn")
    assert_loads(*written, 3)
    assert loaded(written.folder)[f"{ATTENTION}.q_proj.weight"].input_scale.tolist() == [3]


@pytest.mark.slow
def test_a_quantized_head_and_router_are_widened(tiny, tmp_path, messages):
    source, others = wide(tiny, "scout", **SMALL), [("lm_head", integers(8, "channel"))]
    folder, model = write_compressed(source, tmp_path, integers(), others=others, ignore=())
    np.testing.assert_array_equal(loaded(folder)["lm_head.weight"], model.lm_head.weight)
    assert messages("Widening 'lm_head.weight")


@pytest.mark.slow
def test_fused_parts_are_multiplied_apart_only_if_their_formats_or_orders_differ(written):
    def fused(name):
        [layer] = opened(written(name).folder)[1].model.layers
        return layer.self_attn.qkv_proj.weight.get_value(), layer.mlp.experts.gate_up_proj.weight

    assert isinstance(fused("gptq-actorder")[0], GroupQuantized)
    attention, experts = fused("gptq-mixed")
    queries, keys, values = attention.parts
    assert (queries.element, keys.dtype, values.element, values.group) == ("int4", "f4", "int8", 32)
    assert [part.element for part in experts.get_value().parts] == ["int4", "int4"]


def test_an_activation_order_that_moves_nothing_costs_nothing(copied):
    def adjacent(tensors):
        return {name: one.sort().values for name, one in tensors.items() if "g_idx" in name}

    def output(folder):
        return opened(folder, 2)[1].model.layers[0].self_attn.o_proj.weight.get_value()

    assert isinstance(output(folder := copied("gptq-actorder")), Gathered)
    assert output(alter_tensors(folder, adjacent)).order is None


def test_autogptqs_biases_of_zero_are_accepted_and_others_refused(copied):
    zeros = {f"{KEYS}.bias": torch.zeros(64)}
    zeros |= {f"{EXPERTS}.{expert}.down_proj.bias": torch.zeros(192) for expert in range(4)}
    opened(folder := alter_tensors(copied("gptq-actorder"), lambda _: zeros))
    with pytest.raises(ConfigError, match=f"holds '{KEYS}.bias'"):
        opened(alter_tensors(folder, with_last(f"{KEYS}.bias", 0.5)))


@pytest.mark.parametrize(
    ("width", "size", "shard", "group"),
    [(14336, 1, 14336, 128), (14336, 3, 4800, 64), (768, 4, 192, 64), (2880, 8, 384, 128)],
)
def test_scales_cover_as_many_inputs_as_the_shards_allow(tiny, width, size, shard, group):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    overrides = {"intermediate_size": width, "quantization_config": config}
    model = Model(layout_of(tiny(), tensor_parallel_size=size, hf_overrides=overrides))
    first, second = model.model.layers
    assert jax.tree.structure(first) == jax.tree.structure(second)  # so they are traced once
    down = first.mlp.down_proj.weight.get_value()
    assert (down.inputs, down.group) == (shard, group)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("qwen2.5-7b-awq", 4 + (16 + 8) / 128),
        ("qwen3-235b-a22b-nvfp4", 4 + 8 / 16),
        ("gpt-oss-120b", 4 * 2944 / 2880 + 8 / 32),  # rows are padded to whole blocks
    ],
)
def test_real_models_stay_small(configs, name, bits):
    layout = layout_of(configs / name, dtype="bfloat16")
    each = [one for one, _ in named_weights(Model(layout)) if hasattr(one.get_value(), "words")]
    values = sum(np.prod(one.get_value().shape) for one in each)
    assert 8 * bytes_per_device(each) / values == pytest.approx(bits, rel=0.005)


def without(name):
    return lambda _: {name: None}


def changed(name, change):
    return lambda tensors: {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", without(f"{KEYS}.scales"), f"lacks '{KEYS}.scales'.*{KEYS}.qweight"),
        ("awq", without(f"{EXPERT}.qzeros"), r"lacks '.*2\.w2\.qzeros'"),
        ("awq", changed(f"{KEYS}.scales", lambda x: x[1:]), rf"{KEYS}.scales .*\[2, 64\].*\[3, 64"),
        ("awq", changed(f"{KEYS}.qweight", torch.Tensor.long), f"{KEYS}.qweight .*int64.*int32"),
        ("awq", changed(f"{KEYS}.scales", torch.Tensor.int), f"{KEYS}.scales .*a float type"),
        ("awq", lambda _: {f"{KEYS}.weight": torch.ones(64, 192)}, f"both '{KEYS}.weight'"),
        ("awq", lambda _: {f"{KEYS}.g_idx": torch.ones(192)}, f"holds '{KEYS}.g_idx'"),
        ("gptq-actorder", without(f"{KEYS}.g_idx"), f"lacks '{KEYS}.g_idx'"),
        ("gptq-actorder", with_last(f"{EXPERT}.g_idx", 9), f"{EXPERT}.g_idx .* put 64 inputs"),
        ("gptq-actorder", changed(f"{KEYS}.qzeros", lambda x: x[:, 1:]), f"{KEYS}.qzeros .*shape"),
        ("nvfp4", without(f"{KEYS}.weight_global_scale"), f"lacks '{KEYS}.weight_global_scale'"),
        ("nvfp4", changed(f"{KEYS}.weight_scale", torch.Tensor.float), "float32.*float8_e4m3fn"),
        ("nvfp4", lambda t: renamed(t, "k_proj.weight_packed", "k_proj.qweight"), "in AWQ or GPTQ"),
        ("w8a8-static", without(f"{EXPERT}.weight_scale"), r"lacks '.*2\.w2\.weight_scale'"),
        slow("w4a16", with_last(f"{KEYS}.weight_shape", 64), r"weight_packed .*imply \[64, 8\]"),
        slow("modelopt", without(f"{KEYS}.weight_scale_2"), f"lacks '{KEYS}.weight_scale_2'"),
        slow("gpt-oss", without(f"{EXPERTS}.down_proj_scales"), "lacks .*down_proj.scales"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name_before_any_weight_is_read(copied, name, change, message):
    with pytest.raises(ConfigError, match=message):
        opened(alter_tensors(copied(name), change))


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("awq", f"{KEYS}.scales", np.inf),
        ("nvfp4", f"{KEYS}.weight_scale", np.nan),
        ("nvfp4", f"{KEYS}.weight_scale", -2),
        ("nvfp4", f"{EXPERT}.weight_global_scale", 0),
        slow("gpt-oss", f"{EXPERTS}.down_proj_scales", 255),
    ],
)
def test_a_value_that_is_no_scale_is_refused_by_name(copied, name, tensor, value):
    with pytest.raises(ConfigError, match=f"{tensor}.* cannot be a scale"):
        loaded(alter_tensors(copied(name), with_last(tensor, value)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"desc_act": False}, "g_idx .* reorders the inputs, but config.json"),
        ({"sym": True}, "qzeros .* zero point .* symmetric"),
        ({"bits": 8}, "scales .* has the shape"),
        ({"group_size": 32}, "scales .* has the shape"),
        ({"quant_method": "awq", "checkpoint_format": None}, "scales .* has the shape"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(copied, settings, message):
    folder = copied("gptq-actorder")
    alter_config(folder, lambda config: config["quantization_config"].update(settings))
    with pytest.raises(ConfigError, match=message):
        loaded(folder)


def test_a_truncated_file_is_refused_before_anything_compiles(copied, monkeypatch):
    monkeypatch.setattr("jaxllm.runtime.start.Compiler", lambda *_, **__: pytest.fail("compiled"))
    file = copied("awq") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=r"model\.safetensors is truncated"):
        LLM(file.parent)


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("qwen2.5-7b-awq", ["awq", "awq_marlin", "moe_wna16"], "gptq_marlin"),
        ("qwen3-235b-a22b-nvfp4", ["modelopt", "modelopt_fp4"], "fp8"),
        ("gpt-oss-20b", ["mxfp4", "gpt_oss_mxfp4"], "compressed-tensors"),
    ],
)
def test_the_flag_may_name_the_checkpoints_format_as_vllm_does(configs, name, accepted, refused):
    for flag in accepted:
        assert config_of(configs / name, quantization=flag).model == config_of(configs / name).model
    with pytest.raises(ConfigError, match=f"--quantization is {refused}, .* is in the format"):
        config_of(configs / name, quantization=refused)


def test_modelopts_algorithm_may_be_in_lower_case(configs):
    def model(algorithm):
        described = {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}
        return config_of(configs / "qwen3-235b-a22b-nvfp4", hf_overrides=described).model

    found, expected = model("nvfp4"), model("NVFP4")
    assert found == expected and found.quantization.modules


@pytest.mark.parametrize(
    ("name", "file"), [("gptq-asymmetric", "quantize_config.json"), ("awq", "quant_config.json")]
)
def test_with_the_flag_the_settings_may_be_in_the_quantizers_own_file(copied, name, file):
    folder = copied(name)
    expected, config = config_of(folder).model, json.loads((folder / "config.json").read_text())
    method = (settings := config.pop("quantization_config")).pop("quant_method")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / file).write_text(json.dumps(settings))
    assert config_of(folder, quantization=method).model == expected
    with pytest.raises(ConfigError, match="pass --quantization gptq or awq"):
        LLM(folder)


@pytest.mark.parametrize("option", ["quantization", "load_format"])
@pytest.mark.parametrize("value", ["gguf", "bitsandbytes"])
def test_gguf_and_bitsandbytes_are_refused_with_what_to_use(option, value):
    with pytest.raises(ConfigError, match=f"(?i)not read {value} weights.*AWQ, GPTQ"):
        EngineOptions(**{option: value})


def test_the_log_says_when_activations_are_left_alone(configs, messages):
    config_of(configs / "qwen2.5-7b-awq")
    assert not messages("weight-only")
    config_of(configs / "qwen3-235b-a22b-nvfp4")
    assert messages("NVFP4 weights run weight-only")


@pytest.mark.parametrize(
    "name", ["gptq-actorder", *map(slow, ["w8a16", "nvfp4", "mixed", "gpt-oss"])]
)
def test_dummy_weights_are_like_real_ones_and_the_same_on_any_mesh(written, name):
    layout = layout_of(written(name).folder, tensor_parallel_size=3)
    model, stored = Model(layout), DummyCheckpoint(layout.model, 0)

    def drawn(name):
        return np.stack([one.read() for one in unstack(stored.tensors[name])])

    assert_devices_hold(drawn, model, layout, dummy_weights(model, layout, 0))
    values = drawn(f"{EXPERTS}.up_proj.weight")
    assert values.std() == pytest.approx(0.02, rel=0.03)
    assert len(np.unique(values)) >= 15
