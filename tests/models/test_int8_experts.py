"""`--quantization int8_per_channel_weight_only` rounds each row of the routed experts."""

import shutil

import jax
import pytest
import torch

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints.convert import convert
from jaxllm.cli import main
from jaxllm.config.options import EngineOptions
from tests.conftest import ON_GPU
from tests.layouts import config_of
from tests.llm.training import compiling_nothing, tensors_of, trained
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_fp8 import alter_tensors
from tests.tiny_models import reference_model

FLAG = "int8_per_channel_weight_only"
LIMITS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "num_gpu_blocks_override": 32}

slow = pytest.mark.slow
needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def with_rounded_experts(folder, shard=None):
    """transformers' model, with each device's part of a row of the experts rounded."""
    model = reference_model(folder)
    stacks = {n: w for n, w in model.named_parameters() if ".experts." in n and w.ndim == 3}
    assert stacks
    for name, stack in stacks.items():
        for rows in stack.split(shard, dim=-1) if shard and "down" in name else [stack]:
            scales = (rows.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
            rows.copy_((rows / scales).round().clamp(-127, 127) * scales)
    return model


def answer(llm):
    return llm.generate(random_prompt(20), scored(4))[0]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("gemma4", marks=[pytest.mark.gpu] * ON_GPU),
        *(
            pytest.param(n, marks=slow)
            for n in ("mixtral", "qwen3_next", "nemotron_h", "deepseek_v3")
        ),
    ],
)
def test_it_matches_transformers_with_rounded_experts_and_not_without(tiny, family):
    with LLM(tiny(family), quantization=FLAG, **LIMITS) as llm:
        output = answer(llm)
    assert_matches(output, with_rounded_experts(tiny(family)))
    with pytest.raises(AssertionError):
        assert_matches(output, reference_model(tiny(family)))


@slow
@needs_devices
@pytest.mark.parametrize(("tp", "spread"), [(2, False), (3, False), (3, True)])
def test_it_matches_on_several_devices(tiny, tp, spread):
    shard = None if spread else 64  # of the experts' 104 inputs, which leaves a third device none
    options = {"tensor_parallel_size": tp, "enable_expert_parallel": spread}
    with LLM(tiny("mixtral"), quantization="experts_int8", **options, **LIMITS) as llm:
        assert_matches(answer(llm), with_rounded_experts(tiny("mixtral"), shard))


@slow
def test_an_update_is_quantized_as_a_load_is(tiny):
    tuned = tiny("mixtral", edit=trained)
    with LLM(tiny("mixtral"), quantization=FLAG, **LIMITS) as llm:
        with compiling_nothing():
            llm.update_weights(tensors_of(tuned))
        assert_matches(answer(llm), with_rounded_experts(tuned))


@slow
def test_a_converted_checkpoint_stores_the_rounded_experts(tiny, tmp_path):
    source, out = tiny("gemma4"), tmp_path / "converted"
    convert(EngineOptions(model=str(source), quantization=FLAG), str(out))
    stored, asked = (config_of(out), config_of(source, quantization=FLAG))
    assert stored.model.quantization.modules == asked.model.quantization.modules
    with LLM(out, **LIMITS) as llm:
        assert_matches(answer(llm), with_rounded_experts(source))


def test_converting_refuses_an_expert_that_holds_nan(tiny, tmp_path):

    source = shutil.copytree(tiny("mixtral"), tmp_path / "source")
    name = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    alter_tensors(source, lambda tensors: {name: tensors[name] * torch.nan})
    with pytest.raises(ConfigError, match=r"experts\.1\.w2\.weight .* holds NaN or infinity"):
        convert(EngineOptions(model=str(source), quantization=FLAG), str(tmp_path / "out"))


@slow
@needs_devices
@pytest.mark.parametrize("flags", ["-tp=3", "--dtype=bfloat16", "--load-format=dummy"])
def test_check_finds_no_departure(tiny, flags):
    limits = ["--max-model-len=128", "--max-num-seqs=4", "--max-num-batched-tokens=64"]
    assert main(["check", str(tiny("gemma4")), "-q", FLAG, *limits, flags]) == 0


def test_a_model_without_experts_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"quantizes only routed experts, and .* has none"):
        config_of(tiny(), quantization=FLAG)
