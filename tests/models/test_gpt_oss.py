"""gpt-oss's sinks, biases and clamped gate, wherever its heads and experts lie."""

import shutil
from types import MethodType

import jax
import numpy as np
import pytest

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import check_tensors
from jaxllm.config.settings import Settings
from jaxllm.models.decoder import Model
from jaxllm.models.families import parse_model_config
from tests.config.test_families import parse, rope_of
from tests.conftest import ON_GPU
from tests.layouts import layout_of
from tests.matching import TOLERANCE, assert_matches, random_prompt, reference_logits, scored
from tests.tiny_models import reference_model

LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "max_model_len": 128, "block_size": 4}
LIMITS |= {"dtype": "float32", "num_gpu_blocks_override": 400}
EXPERTS = "model.layers.1.mlp.experts"

needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def split(size, **options):
    options |= {"tensor_parallel_size": size}
    return pytest.param(options, marks=needs_devices, id=str(options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=[pytest.mark.gpu] * ON_GPU),
        split(3),  # heads and the experts' width are padded
        split(3, enable_expert_parallel=True),  # the last device has one of the 7 experts
        split(8),  # KV heads are copied, so their queries' sinks are divided
        split(1, pipeline_parallel_size=3),
    ],
)
def test_matches_transformers_past_its_window_in_chunks_and_from_the_cache(tiny, options):
    prompts = [random_prompt(length) for length in (1, 5, 45)]
    again = {"prompt_token_ids": [*prompts[-1]["prompt_token_ids"][:42], 9, 8, 7]}
    with LLM(tiny("gpt_oss"), **LIMITS, **options) as llm:
        outputs = llm.generate(prompts, scored(12))
        outputs += llm.generate(again, scored(12))
        outputs += llm.generate(random_prompt(40, seed=1), scored(1, prompt_logprobs=1))
    assert outputs[3].num_cached_tokens == 40
    for output in outputs:
        assert_matches(output, reference_model(tiny("gpt_oss")))


def without_limit(bound):
    def gate(experts, both):
        gate, up = both[..., ::2], both[..., 1::2]
        gate = gate if bound == "gate" else gate.clamp(max=7)
        up = up.clamp(None if bound == "low" else -7, None if bound == "high" else 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    return lambda layer: setattr(
        layer.mlp.experts, "_apply_gate", MethodType(gate, layer.mlp.experts)
    )


def test_the_tiny_model_depends_on_its_sinks_and_on_each_limit(tiny):
    """Otherwise matching it would prove nothing about them."""
    ids = random_prompt(45)["prompt_token_ids"]

    def logits(change):
        model = reference_model(tiny("gpt_oss"))
        model.set_experts_implementation("eager")
        change(model.model.layers[1])
        return reference_logits(model, ids)

    plain = logits(without_limit(None))
    np.testing.assert_allclose(plain, logits(lambda layer: None), atol=1e-5)
    changes = [*map(without_limit, ("gate", "low", "high"))]
    changes.append(lambda layer: layer.self_attn.sinks.copy_(layer.self_attn.sinks.roll(1)))
    for change in changes:
        assert np.abs(logits(change) - plain).max() > 20 * TOLERANCE


@pytest.mark.parametrize("name", ["gpt-oss-20b-bf16", "gpt-oss-120b-bf16"])
def test_the_real_configs_give_the_windows_and_yarn_of_transformers(configs, name):
    from transformers import AutoConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

    ours = parse_model_config(Settings.read(configs / name / "config.json"))
    config = AutoConfig.from_pretrained(configs / name)
    rotary = GptOssRotaryEmbedding(config)
    np.testing.assert_allclose(rope_of(ours).frequencies, rotary.inv_freq, rtol=2e-6)
    assert rope_of(ours).magnitude == pytest.approx(rotary.attention_scaling)
    assert [layer.window and layer.window.size for layer in ours.layers] == [
        config.sliding_window if kind == "sliding_attention" else None
        for kind in config.layer_types
    ]
    assert (ours.max_length, ours.stored_dtype) == (config.max_position_embeddings, "bfloat16")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"swiglu_limit": 10}, "swiglu_limit of 10.*It runs 7"),
        ({"swiglu_alpha": 1}, r"swiglu_alpha of 1\b.*It runs 1\.702"),
        ({"num_local_experts": 0}, "num_local_experts is 0"),
    ],
)
def test_another_gate_or_a_model_without_experts_is_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        parse(model_type="gpt_oss", **values)


def opened(tiny, folder, change):
    from tests.tiny_fp8 import alter_tensors

    layout = layout_of(alter_tensors(shutil.copytree(tiny("gpt_oss"), folder / "model"), change))
    checkpoint = ModelCheckpoint(folder / "model", layout.model)
    check_tensors(checkpoint, Model(layout), layout)
    return checkpoint


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.layers.1.self_attn.sinks", lambda _: None, r"lacks '.*\.1\.self_attn\.sinks'"),
        ("model.layers.1.self_attn.sinks", lambda x: x[:2], r"sinks .*\[2\].*implies \[6\]"),
        ("model.layers.1.mlp.router.bias", lambda _: None, r"lacks '.*\.1\.mlp\.router\.bias'"),
        (f"{EXPERTS}.down_proj_bias", lambda _: None, r"lacks '.*\.1\..*down_proj\.bias'"),
        (f"{EXPERTS}.gate_up_proj_bias", lambda x: x[:, ::2], r"proj_bias .*implies \[7, 208\]"),
        (f"{EXPERTS}.gate_up_proj", lambda x: x.mT, r"gate_up_proj .*implies \[7, 72, 208\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(tiny, tmp_path, name, change, message):
    with pytest.raises(ConfigError, match=message):
        opened(tiny, tmp_path, lambda tensors: {name: change(tensors[name])})


def a_module_for_each_expert(tensors):
    """A change after which gate and up are still fused, but in `Linear` modules."""
    changed = {}
    for module in ("gate_up_proj", "down_proj"):
        weights, biases = (tensors[f"{EXPERTS}.{module}{end}"] for end in ("", "_bias"))
        changed |= {f"{EXPERTS}.{module}": None, f"{EXPERTS}.{module}_bias": None}
        for expert, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            own = f"{EXPERTS}.{expert}.{module}"
            changed |= {f"{own}.weight": weight.T, f"{own}.bias": bias}
    return changed


@pytest.mark.parametrize("change", [lambda _: {}, a_module_for_each_expert], ids=["stack", "each"])
def test_any_rows_of_the_gate_are_even_outputs_and_those_of_up_odd_ones(tiny, tmp_path, change):
    tensors = opened(tiny, tmp_path, change).tensors
    theirs = reference_model(tiny("gpt_oss")).model.layers[1].mlp.experts
    stored = {"weight": theirs.gate_up_proj.mT, "bias": theirs.gate_up_proj_bias[..., None]}
    some = (slice(2, 5), slice(7, 104), slice(0, 9))
    for first, half in enumerate(("gate", "up")):
        for kind, both in stored.items():
            ours = tensors[f"{EXPERTS}.{half}_proj.{kind}"]
            np.testing.assert_array_equal(ours.read(), both[:, first::2])
            np.testing.assert_array_equal(ours.read(some), both[:, first::2][some])
