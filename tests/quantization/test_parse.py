"""Quantization configs as we read them, against what compressed-tensors does with the same ones."""

import copy
import json
import pickle
import random
from pathlib import Path

import pytest

from jaxllm.config import patterns
from jaxllm.config.quantization import Fp8Scheme
from jaxllm.config.settings import Settings
from jaxllm.models.families import parse_model_config
from jaxllm.types.errors import ConfigError
from tests.tiny_models import SHAPE

FP8 = {"type": "float", "num_bits": 8}
CHANNEL, TENSOR = FP8 | {"strategy": "channel"}, FP8 | {"strategy": "tensor"}
BLOCK = FP8 | {"strategy": "block", "block_structure": [128, 128]}
TOKEN = FP8 | {"strategy": "token", "dynamic": True}
GROUP = FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
LAYER = "model.layers.1."
QUERY = LAYER + "self_attn.q_proj"
EXPERTS = {f"{LAYER}mlp.experts.{name}_proj" for name in ("gate", "up", "down")}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        QUERY: {"quant_algo": "FP8"},
        LAYER + "mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}


def group(weights=CHANNEL, inputs=TOKEN, targets=("Linear",)):
    return {"weights": weights, "input_activations": inputs, "targets": list(targets)}


def compressed(*groups, **values):
    numbered = {f"group_{index}": each for index, each in enumerate(groups or [group()])}
    stored = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return stored | {"config_groups": numbered} | values


def native(**values):
    return {"quant_method": "fp8"} | values


def parse(quantization, model_type="llama"):
    values = {"text_config": SHAPE} if model_type == "llama4" else SHAPE
    values = values | {"model_type": model_type, "quantization_config": quantization}
    return parse_model_config(Settings(values, Path("config.json"))).quantization


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (compressed(), {}),
        (compressed(group(TENSOR, TENSOR)), {"activations": "static"}),
        (compressed(group(inputs=None), format="naive-quantized"), {"activations": None}),
        (compressed(group(BLOCK, GROUP)), {"block": (128, 128)}),
        (compressed(group(BLOCK | {"block_structure": "64x128"}, GROUP)), {"block": (64, 128)}),
        (compressed(sparsity_config={"format": "dense"}, transform_config={}), {}),
        (native(), {}),
        (native(activation_scheme="static"), {"activations": "static"}),
        (native(fmt="e4m3", weight_block_size=[128, 128]), {"block": (128, 128)}),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 900.0}, {"input_cap": 900}),
        ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, {"activations": "static"}),
    ],
)
def test_each_method_gives_its_scheme(config, scheme):
    quantization = parse(config, "mixtral")
    assert {quantization.scheme(module) for module in (QUERY, *EXPERTS)} == {Fp8Scheme(**scheme)}
    assert quantization.scheme("lm_head") is quantization.scheme(LAYER + "mlp.router") is None
    assert not quantization.fp8_cache and not quantization.on_load


@pytest.mark.parametrize(
    ("groups", "ignore"),
    [
        ([group()], [QUERY, "re:.*down", "re:layers", "model.layers.0.self_attn"]),
        ([group(targets=["re:.*mlp", QUERY])], [r"re:model\.layers\.0\..*(up|gate)_proj$"]),
        (
            [
                group(),
                group(BLOCK, GROUP, [QUERY]),
                group(TENSOR, TENSOR, ["re:.*self_attn"]),
            ],
            ["re:.*o_proj"],
        ),
    ],
)
def test_targets_and_exemptions_match_compressed_tensors(groups, ignore):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoConfig, AutoModelForCausalLM

    config = compressed(*groups, ignore=["lm_head", *ignore])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE))
    apply_quantization_config(model, QuantizationConfig.model_validate(copy.deepcopy(config)))
    schemes = {
        "channel": Fp8Scheme(),
        "block": Fp8Scheme(block=(128, 128)),
        "tensor": Fp8Scheme(activations="static"),
    }
    ours = parse(config)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            theirs = getattr(module, "quantization_scheme", None)
            assert ours.scheme(name) == (theirs and schemes[theirs.weights.strategy]), name


@pytest.mark.parametrize(
    ("model_type", "config", "exempt"),
    [
        ("llama4", compressed(ignore=["language_model." + QUERY, "re:vision_model"]), {QUERY}),
        ("llama4", compressed(ignore=["layers.1.self_attn.q_proj"]), {QUERY}),
        ("llama4", compressed(ignore=[LAYER + "feed_forward.experts"]), EXPERTS),
        ("mixtral", compressed(ignore=[r"re:.*1.block_sparse_moe.experts.\d+.w[123]"]), EXPERTS),
        ("mixtral", compressed(ignore=[r"re:.*1\.mlp\.experts"]), EXPERTS),
        ("mixtral", compressed(ignore=["re:.*gate"]), set()),
        ("granitemoe", compressed(ignore=[r"re:.*1\..*put_linear"]), EXPERTS),
        ("qwen3_moe", native(modules_to_not_convert=[LAYER + "mlp"]), EXPERTS),
        ("llama", native(ignored_layers=[LAYER + "mlp.gate", QUERY]), {QUERY}),
        ("llama", native(modules_to_not_convert=["*.1.*q_proj"]), {QUERY}),
    ],
)
def test_exemptions_are_matched_under_every_name(model_type, config, exempt):
    everything = set(parse(compressed(), model_type).modules)
    assert everything - set(parse(config, model_type).modules) == exempt


def test_a_pattern_for_the_experts_up_projection_leaves_their_gates_alone():
    quantization = parse(compressed(group(), group(TENSOR, TENSOR, ["re:.*up_proj"])), "qwen3_moe")
    static = {name for name in EXPERTS if quantization.scheme(name).activations == "static"}
    assert static == {LAYER + "mlp.experts.up_proj"}


def test_gptqs_first_matching_dynamic_rule_decides():
    rules = {r"-:.*\.0\.": {}, "+:.*q_proj": {"bits": 8}, ".*self_attn": {"group_size": 32}}
    listed = [["self_attn.k_proj", "self_attn.q_proj"], ["mlp.up_proj"]]
    quantization = parse(GPTQ | {"dynamic": rules, "modules_in_block_to_quantize": listed})
    found = {name: quantization.scheme(name) for name in quantization.modules}
    assert {name.removeprefix(LAYER): (one.bits, one.group) for name, one in found.items()} == {
        "self_attn.q_proj": (8, 128),
        **{f"self_attn.{name}_proj": (4, 32) for name in "kvo"},
        "mlp.up_proj": (4, 128),
    }


def test_modelopts_mixed_precision_follows_its_list_of_layers():
    quantization = parse(MIXED, "qwen3_moe")
    names = {module: quantization.scheme(module).name for module in quantization.modules}
    assert names == {QUERY: "FP8"} | dict.fromkeys(EXPERTS, "NVFP4")
    assert quantization.scheme_if_stored("lm_head").name == "NVFP4"
    assert quantization.name == "FP8 and NVFP4"


def test_stored_tensors_outrank_the_config():
    config = compressed(group(), group(TENSOR, TENSOR, [QUERY]), ignore=[QUERY])
    planned = parse(config)
    stored = planned.with_stored(
        {name: planned.scheme_if_stored(name) for name in (QUERY, "lm_head")}
    )
    assert stored.scheme(QUERY) == Fp8Scheme(activations="static")
    assert stored.scheme("lm_head") == Fp8Scheme()
    assert stored.scheme(LAYER + "mlp.up_proj") is None
    assert "modules=('lm_head', 'model." in repr(stored)  # sorted, for the compile cache's key
    assert hash(pickle.loads(pickle.dumps(stored))) == hash(stored)


def test_a_checkpoint_may_quantize_only_its_cache():
    quantization = parse(compressed(config_groups={}, format="dense", kv_cache_scheme=TENSOR))
    assert quantization.fp8_cache and not quantization.modules


@pytest.mark.parametrize(
    ("name", "count", "block"),
    [
        ("llama-3.1-8b-fp8-dynamic", 32 * 7, None),
        ("qwen3-30b-a3b-fp8", 48 * 7, (128, 128)),
        ("llama-4-maverick-fp8", 48 * 7 + 24 * 3, None),
    ],
)
def test_real_configs_quantize_every_projection(configs, name, count, block):
    model = parse_model_config(Settings.read(configs / name / "config.json"))
    schemes = [model.quantization.scheme(module) for module in model.quantization.modules]
    assert schemes == [Fp8Scheme(block=block)] * count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "aqlm"}, "'aqlm'.*compressed-tensors"),
        (compressed(group(CHANNEL | {"type": "int"})), "int8 with format 'float-quantized'"),
        (compressed(group(CHANNEL | {"num_bits": 4})), "weights in float4"),
        (compressed(group(inputs=TOKEN | {"type": "int"})), "activations in int8"),
        (compressed(group(CHANNEL | {"symmetric": False})), "symmetric False"),
        (compressed(group(GROUP)), "strategy 'group'"),
        (compressed(group(CHANNEL, GROUP)), "group_size 128"),
        (compressed(group(BLOCK, TENSOR)), "static activations"),
        (compressed(group(None)), "activations other than"),
        (compressed(*[group()] * 257), "at most 256 groups"),
        (compressed(format="dense"), "format 'dense'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(kv_cache_scheme=TENSOR | {"type": "int"}), "KV cache in int8"),
        (compressed(kv_cache_scheme=FP8 | {"strategy": "attn_head"}), "attn_head"),
        (compressed(ignore="lm_head"), "ignore is 'lm_head'.*list"),
        (compressed(ignore=["re:("]), "in ignore is not a usable regular expression"),
        (compressed(ignore=["re:((a{999}){999}){999}"]), "repeats"),
        (compressed(group(INT4 | {"num_bits": 3}), format="pack-quantized"), "weights in int3"),
        (compressed(group(INT4), format="marlin-24"), "int4 with format 'marlin-24'"),
        (compressed(group(INT4 | {"group_size": 24}), format=None), "group_size 24"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'.*AWQ, GPTQ"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "AWQ with version 'gemv'"),
        (AWQ | {"bits": 8}, "AWQ with bits 8"),
        (AWQ | {"backend": "llm-awq"}, "AWQ with backend 'llm-awq'"),
        (GPTQ | {"bits": 3}, "GPTQ with bits 3"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "GPTQ with bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"group_size": None}, "group_size is missing"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "in dynamic is not a usable regular expression"),
        (MIXED | {"quantized_layers": {QUERY: {"quant_algo": "MXFP8"}}}, "MXFP8"),
        (MIXED | {"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 with group_size 32"),
        (native(fmt="e5m2"), "e5m2"),
        (native(weight_block_size=[128]), "weight_block_size.*two sizes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=rf"config\.json.*{message}"):
        parse(config)


def test_wildcards_for_every_layer_do_not_count_toward_the_time_limit(configs, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 0)
    ignore = [f"model.layers.{layer}.self_attn*" for layer in range(94)]
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignore}
    settings = Settings.read(configs / "qwen3-235b-a22b-nvfp4" / "config.json")
    model = parse_model_config(settings.updated({"quantization_config": config}))
    assert len(model.quantization.modules) == 94 * 3


def test_a_pattern_that_backtracks_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 0.1)
    with pytest.raises(ConfigError, match="take over"):
        parse(compressed(ignore=[r"re:((.|.|.)+)+\1\d{9}"]))


def test_damaged_values_are_read_or_give_a_config_error():
    junk = [None, True, 0, -1, 1e308, float("nan"), "", "x", "²x1", [], [1], [[]], {"a": {}}]
    configs = [
        compressed(group(BLOCK, GROUP), ignore=[], kv_cache_scheme=TENSOR, sparsity_config={}),
        native(fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]),
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}},
        compressed(group(INT4 | {"actorder": "group"}, None), format="pack-quantized"),
        AWQ,
        GPTQ | {"dynamic": {"+:.*up": {"bits": 8}}, "modules_in_block_to_quantize": [["up_proj"]]},
        MIXED,
    ]
    choose = random.Random(0).choice
    for _ in range(1500):
        section = config = json.loads(json.dumps(choose(configs)))
        while isinstance(section[key := choose(list(section))], dict) and choose([0, 1, 1, 1]):
            if not section[key]:
                break
            section = section[key]
        section[key] = choose(junk)
        try:
            hash(parse(config))
        except ConfigError:
            continue
