"""Adapters on experts and on FP8 layers match peft in a mixed batch, however the model is split."""

import copy
from functools import partial

import jax
import numpy as np
import pytest

from jaxllm import LLM, LoRARequest
from tests.checkpoints.test_peft import configure
from tests.checkpoints.test_peft_experts import rename
from tests.matching import assert_matches, log_softmax, random_prompt, reference_logits, scored
from tests.tiny_adapters import ATTENTION, LINEARS, STACKS, adapt, reference_with_adapter
from tests.tiny_fp8 import SeparateExperts, write_fp8, write_fp8_maverick
from tests.tiny_models import reference_model

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 8, "num_gpu_blocks_override": 48}
SCOUT = {"num_hidden_layers": 2, "num_experts_per_tok": 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run(base, adapters, size=1, how="", tokens=1):
    """Each adapter's folder, or None, gets two prompts. All fit one step, to compile little."""
    if size > jax.device_count():
        pytest.skip("needs more devices")
    options = {"enable_expert_parallel": "whole" in how, "fully_sharded_loras": "fully" in how}
    options |= {"enable_lora": True, "max_loras": 3, "tensor_parallel_size": size}
    requests = [at and LoRARequest(at.name, 1 + i, str(at)) for i, at in enumerate(adapters)]
    prompts = [random_prompt(16 // len(adapters), seed) for seed in range(2 * len(adapters))]
    with LLM(base, dtype="float32", **LIMITS | options) as llm:
        return llm.generate(prompts, scored(tokens, prompt_logprobs=1), lora_request=requests * 2)


def check(base, references, *spread, **options):
    """`references` gives peft's model for each adapter's folder."""
    outputs = run(base, list(references), *spread, **options)
    for output, reference in zip(outputs, [*references.values()] * 2, strict=True):
        assert_matches(output, reference)


def adapted(model, tmp_path, **adapters):
    text_only = partial(adapt, exclude_modules=".*vision.*")
    return {None: model} | {
        tmp_path / name: text_only(copy.deepcopy(model), tmp_path / name, seed=seed, **settings)
        for seed, (name, settings) in enumerate(adapters.items())
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "size", "how"),
    [
        ("scout", SCOUT, 4, "whole fully"),
        ("llama4", {}, 1, ""),
        ("qwen3_moe", {}, 3, "fully"),
        ("mixtral", {}, 2, ""),
        ("granitemoe", {}, 8, "whole"),
    ],
)
def test_stacked_experts_routers_and_shared_experts(tiny, tmp_path, family, overrides, size, how):
    base = tiny(family, **overrides)
    router = "gate.weight" if family in ("qwen3_moe", "mixtral") else "router.weight"
    references = adapted(
        reference_model(base),
        tmp_path,
        everything={
            "r": 5,
            "target_modules": [*LINEARS, "embed_tokens", "lm_head"],
            "target_parameters": [*STACKS, router],
        },
        down={"r": 16, "target_modules": [], "target_parameters": STACKS[1:]},
        attention={"target_modules": ATTENTION},
    )
    check(base, references, size, how)


@pytest.mark.slow
def test_mixtral_as_transformers_4_wrote_it(tiny, tmp_path):
    base = tiny("mixtral")
    model = reference_model(base)
    for layer in model.model.layers:
        layer.mlp.experts = SeparateExperts(layer.mlp.experts, inputs_first=False)
    adapt(model, tmp_path, r=3, target_modules=LINEARS[4:])
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    rename(tmp_path, ("mlp", "block_sparse_moe"), *names.items())
    configure(tmp_path, target_modules=[*names.values()], target_parameters=None)
    configure(tmp_path, rank_pattern={}, alpha_pattern={})
    check(base, {tmp_path: reference_with_adapter(base, tmp_path)}, tokens=3)


@pytest.mark.parametrize(
    ("family", "weights", "size", "how"),
    [
        slow("qwen3_moe", (32, 32), 1, ""),
        slow("qwen3_moe", (16, 16), 2, "whole fully"),
        slow("llama", "channel", 3, "fully"),
    ],
)
def test_fp8_weights_and_a_module_for_each_expert(tiny, tmp_path, family, weights, size, how):
    base = write_fp8(tiny(family), tmp_path / "base", weights, inputs=None)
    references = adapted(
        base.dequantized,
        tmp_path,
        patterns={
            "rank_pattern": {r"experts\.[14]\.up_proj": 13, r"2\.down_proj": 1},
            "alpha_pattern": {r"experts\.3\..*": 3},
        },
        sparse={"target_modules": r".*(experts\.[25]\.(gate|up)_proj|0\.self_attn\.v_proj)"},
    )
    check(base.folder, references, size, how)


@pytest.mark.slow
def test_fp8_maverick_with_experts_over_eight_devices_and_fully_sharded(tiny, tmp_path):
    base = write_fp8_maverick(tiny("llama4"), tmp_path / "base")
    references = adapted(
        base.fake_quantized, tmp_path, experts={"target_modules": r".*experts.*_proj"}
    )
    outputs = run(base.folder, list(references), 8, "whole fully")

    def error(output, model):
        """A median, as an activation that rounds the other way alters all that follows."""
        ids = output.prompt_token_ids
        rows = log_softmax(reference_logits(model, ids))
        scores = zip(output.prompt_logprobs[1:], rows, ids[1:], strict=False)
        return np.median([abs(ours[token].logprob - row[token]) for ours, row, token in scores])

    plain, with_adapter = references.values()
    assert min(error(output, plain) for output in outputs[1::2]) > 0.05
    for output, reference in zip(outputs, [plain, with_adapter] * 2, strict=True):
        assert error(output, reference) < 1e-3
