"""Nemotron 3 and Granite 4, where they could go wrong. test_family_features.py has the rest."""

import copy
import json
import math

import pytest

from jaxllm import LLM, ConfigError, LoRARequest, SamplingParams
from jaxllm.cli import main
from tests.configs.models import MODELS
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.models import test_qwen3_5 as recurrent
from tests.models.test_family_features import (  # noqa: F401 (one_bucket is a fixture)
    LIMITS,
    needs_devices,
    one_bucket,
)
from tests.tiny_adapters import adapt
from tests.tiny_models import reference_model

NANO, GRANITE = "nemotron-3-nano-30b-a3b", "granite-4.0-h-tiny"
both = pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid"])
# Whole groups of 64 inputs, for quantizers.
WIDE = {
    "nemotron_h": {"mamba_head_dim": 32, "moe_intermediate_size": 64}
    | {"moe_shared_expert_intermediate_size": 128},
    "granitemoehybrid": {"shared_intermediate_size": 128},
}
WIDE["nemotron_latent"] = WIDE["nemotron_h"] | {"moe_latent_size": 64}


@pytest.mark.slow
@both
def test_turns_and_branches_resume_from_snapshots(tiny, family):
    recurrent.test_turns_and_branches_resume_from_snapshots_and_match_transformers(tiny, family)


@pytest.mark.slow
@pytest.mark.parametrize("caching", [True, False])
@both
def test_chunked_and_preempted_batches_match_transformers(tiny, family, caching, monkeypatch):
    recurrent.test_chunked_and_preempted_batches_match_transformers(
        tiny, family, caching, monkeypatch
    )


@pytest.mark.slow
def test_rejected_draft_tokens_leave_no_trace_in_the_state(tiny):
    # Every token has occurred before, so there is always a draft, which a random model rejects.
    prompt = {"prompt_token_ids": [*range(3, 259), 5]}
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    folder = tiny("nemotron_h", max_position_embeddings=512)
    params, answers = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True), []
    for options in ({}, {"speculative_config": lookup}):
        with LLM(folder, **LIMITS | {"max_model_len": 512}, **options) as llm:
            answers.append(llm.generate(prompt, params)[0].outputs[0].token_ids)
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        {"pipeline_parallel_size": 6},  # some stages then keep no state at all
        {"tensor_parallel_size": 5},  # two devices share each group's norm, and one has padding
    ],
    ids=str,
)
@needs_devices
def test_awkward_splits_match_transformers(tiny, split):
    with LLM(tiny("nemotron_h"), **split, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), scored(4))
    assert_matches(output, reference_model(tiny("nemotron_h")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_", "family", "options"),
    [
        ("modelopt", "nemotron_h", {}),
        ("modelopt", "nemotron_latent", {"tensor_parallel_size": 4, "fully_sharded_loras": True}),
        ("nvfp4", "granitemoehybrid", {"tensor_parallel_size": 3}),
        ("awq", "granitemoehybrid", {"tensor_parallel_size": 2}),
    ],
)
@needs_devices
def test_four_bit_checkpoints_match_with_an_adapter_too(tiny, tmp_path, format_, family, options):
    from tests.tiny_groups import FORMATS, wide

    written = FORMATS[format_](wide(tiny, family, **WIDE[family]), tmp_path / "model")
    targets = rf".*\.(in|up|down|q|o{'|fc._latent' * ('latent' in family)})_proj"
    adapted = adapt(copy.deepcopy(written.dequantized), tmp_path / "a", target_modules=targets)
    requests = [None, LoRARequest("a", 1, str(tmp_path / "a"))]
    with LLM(written.folder, enable_lora=True, **options, **LIMITS) as llm:
        plain, tuned = llm.generate([random_prompt(45)] * 2, scored(4), lora_request=requests)
    assert_matches(plain, written.dequantized)
    assert_matches(tuned, adapted)


@pytest.mark.slow
@needs_devices
def test_check_passes_modelopts_mix_of_static_fp8_and_nvfp4_under_nvidias_names(tiny, tmp_path):
    from tests.tiny_fp8 import alter_config, alter_tensors
    from tests.tiny_groups import wide, write_modelopt

    def stored(name):
        return name.replace("model.", "backbone.")

    def respell(values):
        settings = values["quantization_config"]["quantization"]
        layers = settings["quantized_layers"]
        settings["quantized_layers"] = {stored(name): layers[name] for name in layers}

    source = wide(tiny, "nemotron_latent", **WIDE["nemotron_latent"])
    folder = write_modelopt(source, tmp_path, in_fp8=r".*(mixer\.\w+_proj|shared.*_proj)").folder
    alter_config(folder, respell)
    alter_tensors(folder, lambda old: dict.fromkeys(old) | {stored(n): old[n] for n in old})
    quantization = config_of(folder).model.quantization
    assert quantization.scheme("model.layers.3.mamba.in_proj").activations == "static"
    assert quantization.scheme("model.layers.2.mlp.experts.up_proj").element == "nvfp4"
    limits = ["--max-model-len=128", "--max-num-seqs=4", "--num-gpu-blocks-override=64"]
    assert main(["check", str(folder), *limits, "--max-num-batched-tokens=64", "-tp=2"]) == 0


@pytest.mark.parametrize("name", [NANO, "nemotron-3-super-120b-a12b", GRANITE])
def test_real_configs_and_their_resaved_forms_give_transformers_layers(configs, tmp_path, name):
    import torch
    from transformers import AutoConfig, AutoModel

    ours, config = config_of(configs / name).model, AutoConfig.from_pretrained(configs / name)
    with torch.device("meta"):
        layers = AutoModel.from_config(config).layers
    for block, layer in zip(ours.layers, layers, strict=True):
        others = ("conv1d.weight", "gate.weight", "router.weight")
        named = layer.named_parameters()
        size = sum(one.numel() for key, one in named if one.ndim > 1 and not key.endswith(others))
        assert size == sum(math.prod(each[1:4]) for each in block.projections(ours.hidden_size))
        assert block.mixer.rope is None
    config.save_pretrained(tmp_path)
    assert config_of(tmp_path).model == ours


def test_experts_with_no_gate_can_be_left_out_of_quantization_by_name(tmp_path):
    left_out = [f"backbone.layers.1.mixer.experts.0.{name}_proj" for name in ("up", "down")]
    settings = {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": left_out}
    values = MODELS[NANO] | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(values))
    modules = config_of(tmp_path).model.quantization.modules
    assert [f"model.layers.{n}.mlp.experts.up_proj" in modules for n in (1, 3)] == [False, True]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (NANO, {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern is 'M.X'"),
        (NANO, {"num_hidden_layers": 5}, "no layer of full attention"),
        (NANO, {"n_groups": 7}, "n_groups is 7.*divisor"),
        (NANO, {"mlp_hidden_act": "silu"}, "mlp_hidden_act.*relu2"),
        (NANO, {"mlp_bias": True}, "mlp_bias"),
        (NANO, {"time_step_limit": [1, 0]}, "time_step_limit"),
        (GRANITE, {"mamba_d_head": 32}, "mamba_n_heads.*3072 wide"),
        (GRANITE, {"position_embedding_type": "alibi"}, "rope or nope"),
        (GRANITE, {"layer_types": ["mamba"] * 40}, "no layer of full attention"),
    ],
)
def test_what_would_be_wrong_is_refused(configs, name, changes, message):
    with pytest.raises(ConfigError, match=message):
        config_of(configs / name, hf_overrides=changes)
