"""A family gets caching, parallelism, LoRA, FP8, updates and the commands without naming them.

These run for each entry of `tiny_models.FAMILIES` whose model type is not in tests/matrix.
"""

import json
import sys

import jax
import numpy as np
import pytest

from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.checkpoints.convert import convert
from jaxllm.cli import main
from jaxllm.config.options import EngineOptions
from jaxllm.runtime import start  # noqa: F401 (so that no module imports `one_bucket`'s patches)
from tests import tiny_towers
from tests.conftest import ON_GPU
from tests.layouts import config_of
from tests.llm.training import trained
from tests.matching import (
    TOLERANCE,
    assert_matches,
    log_softmax,
    random_prompt,
    reference_logits,
    scored,
)
from tests.matrix.models import OUTSIDE_THE_MATRIX
from tests.tiny_adapters import STACKS, adapt
from tests.tiny_models import reference_model

needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
on_one_device = pytest.mark.gpu if ON_GPU else lambda test: test  # a GPU runs its own kernels

LIMITS = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 64,
}
PROJECTIONS = (
    r"(?!.*(vis|mm_proj)).*\.((q|k|v|qkv|o|out|gate|up|gate_up|down)_proj|in_proj_.*|shared_expert_gate"
    r"|router\.proj|per_layer_(input_gate|projection|model_projection)"
    r"|(q|kv)_[ab]_proj.*|in_proj|(?<=shared_mlp\.)(in|out)put_linear)"
)


@pytest.fixture(autouse=True)
def one_bucket(monkeypatch):
    """Compiling is nearly all that these tests do, so on a CPU all steps take one program."""
    for kind in () if ON_GPU else ("token", "row"):
        path = f"jaxllm.runtime.compile.buckets.{kind}_buckets"
        monkeypatch.setattr(path, lambda limit, _: [limit])


# qwen3_next has the same layers, and test_qwen3_5.py a quick test of these checkpoints.
SLOW = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe"}
SLOW |= {"nemotron_latent", "granite_4_dense"}
SLOW |= {"deepseek_v3", "kimi_k25", "glm4_moe_lite", "glm_moe_dsa"}
SLOW |= tiny_towers.OUTER.keys()  # test_own_resolution.py has their quick test

# An image of gemma4_vision needs a longer step than LIMITS has, and its text model is gemma4's.
NAMES = [name for name in OUTSIDE_THE_MATRIX if name != "gemma4_vision"]


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in NAMES])
def folder(request, tiny):
    return tiny(request.param)


def has_experts(folder):
    return config_of(folder).model.moe is not None


@on_one_device
def test_matches_transformers_alone_and_from_the_prefix_cache(folder):
    first = random_prompt(45)
    again = {"prompt_token_ids": [*first["prompt_token_ids"][:40], 9, 8, 7]}
    with LLM(folder, **LIMITS) as llm:
        outputs = [llm.generate(prompt, scored(12))[0] for prompt in (first, again)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    for output in outputs:
        assert_matches(output, reference_model(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "pp"), [(3, 1), (4, 2)])  # 3 pads the 2 KV heads, and 4 copies them
@needs_devices
def test_matches_peft_on_several_devices_with_and_without_an_adapter(folder, tmp_path, tp, pp):
    base, modules, stacks = reference_model(folder), PROJECTIONS, STACKS
    if base.config.model_type == "nemotron_h":  # peft refuses its `out_proj`
        modules, stacks = f"(?!.*out_proj){modules}", ["experts.up_proj", "experts.down_proj"]
        modules += r"|.*\.fc._latent_proj" * bool(base.config.moe_latent_size)
    stacks = stacks if has_experts(folder) else None
    adapted = adapt(base, tmp_path, r=5, target_modules=modules, target_parameters=stacks)
    options = {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "enable_expert_parallel": has_experts(folder) and pp > 1,
        "fully_sharded_loras": pp > 1,
    }
    requests = [None, LoRARequest("a", 1, str(tmp_path))]
    with LLM(folder, enable_lora=True, **options, **LIMITS) as llm:
        plain, tuned = llm.generate([random_prompt(45)] * 2, scored(8), lora_request=requests)
    assert_matches(plain, reference_model(folder))
    assert_matches(tuned, adapted)
    assert plain.outputs[0].token_ids != tuned.outputs[0].token_ids


@pytest.mark.slow
@needs_devices
def test_fp8_blocks_match_compressed_tensors_on_three_devices(folder, tmp_path):
    """With activations left alone the answer is exact. The blocks divide no width."""
    from tests.tiny_fp8 import write_fp8

    quantized = write_fp8(folder, tmp_path, (32, 32), None)
    prompt, params = random_prompt(45), SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(quantized.folder, tensor_parallel_size=3, **LIMITS) as llm:
        [output] = llm.generate(prompt, params)
    ids = prompt["prompt_token_ids"]
    ours = [
        row[token].logprob for row, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    ]

    def error(model):
        rows = log_softmax(reference_logits(model, ids))
        return np.abs(rows[range(len(ours)), ids[1:]] - ours).max()

    assert error(quantized.dequantized) < TOLERANCE < error(reference_model(folder))


@pytest.mark.slow
def test_a_converted_checkpoint_matches_transformers_before_and_after_an_update(folder, tmp_path):
    convert(EngineOptions(model=str(folder)), str(tmp_path / "converted"))
    tuned = reference_model(folder)
    trained(tuned)
    with LLM(tmp_path / "converted", **LIMITS) as llm:
        [before] = llm.generate(random_prompt(45), scored(4))
        llm.update_weights({name: each.numpy() for name, each in tuned.state_dict().items()})
        [after] = llm.generate(random_prompt(45), scored(4))
    assert_matches(before, reference_model(folder))
    assert_matches(after, tuned)


def test_plan_counts_the_checkpoints_weights(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pallas_kernels.triton_launch", None)  # so nothing compiles
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the command sets these for good
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    # With `keep_vars`, a tied head is the embedding's own object, so the set counts it once.
    stored = reference_model(folder).state_dict(keep_vars=True)
    unused = config_of(folder).model.skipped_prefixes  # such as a tower that is not run
    tensors = {tensor for name, tensor in stored.items() if not name.startswith(unused)}
    capsys.readouterr()
    assert main(["plan", str(folder), "--gpu=H100", "--dtype=float32", "--json"]) == 0
    weights = json.loads(capsys.readouterr().out)["device_bytes"]["weights"]
    assert weights == 4 * sum(tensor.numel() for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("-tp=3 --dtype=bfloat16", marks=needs_devices),
        pytest.param("--quantization=fp8 --kv-cache-dtype=fp8", marks=[pytest.mark.gpu] * ON_GPU),
    ],
)
def test_check_finds_no_departure(folder, flags):
    limits = ["--max-model-len=128", "--max-num-seqs=4", "--num-gpu-blocks-override=64"]
    assert main(["check", str(folder), *limits, "--max-num-batched-tokens=64", *flags.split()]) == 0


@pytest.mark.slow
def test_check_follows_an_image_that_sees_itself_in_local_layers_only(tiny, capsys):
    flags = ["--max-model-len=128", "--max-num-seqs=4", "--dtype=bfloat16"]
    assert main(["check", str(tiny("gemma4_vision")), *flags]) == 0
    assert "tower" in capsys.readouterr().out
