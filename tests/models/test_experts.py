"""Mixtures of experts give transformers' tokens and logprobs, however they are spread."""

import gc

import jax
import pytest

from jaxllm import LLM
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model

LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 8, "num_gpu_blocks_override": 32}
eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def spread(size, whole_experts):
    return {"tensor_parallel_size": size, "enable_expert_parallel": whole_experts}


def check(folder, **options):
    """Llama 4's chunks of 12 end inside a step, a page and an answer.

    Five short prompts outlast the long one, so that all steps take one program.
    """
    prompts = [*(random_prompt(3, seed) for seed in range(5)), random_prompt(31)]
    params = [*[scored(14)] * 5, scored(8, prompt_logprobs=1)]
    with LLM(folder, dtype="float32", **LIMITS, **options) as llm:
        outputs = llm.generate(prompts, params)
    reference = reference_model(folder)
    for output in outputs:
        assert_matches(output, reference)


def test_maverick_beside_its_vision_tower(tiny):
    check(tiny("llama4"))


@pytest.mark.slow
@eight_devices
@pytest.mark.parametrize(
    ("family", "overrides", "size", "whole"),
    [
        ("mixtral", {"sliding_window": 8}, 1, False),
        ("granite", {}, 1, False),
        ("granitemoe", {}, 8, True),  # fewer experts than devices
        ("qwen3_moe", {}, 3, False),  # a width that does not divide
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 3}, 1, False),
    ],
)
def test_other_families(tiny, family, overrides, size, whole):
    check(tiny(family, **overrides), **spread(size, whole))


@eight_devices
@pytest.mark.parametrize(("experts", "whole"), [slow(8, False), slow(8, True), (6, True)])
def test_each_of_scouts_experts_counts_once(tiny, experts, whole):
    shape = {"num_local_experts": experts, "num_experts_per_tok": 2}
    check(tiny("scout", **shape, num_hidden_layers=2, no_rope_layer_interval=2), **spread(4, whole))


def favour_two_experts(model):
    """An `edit`: one channel stays positive in every layer, and routers read only that."""
    model.model.embed_tokens.weight[:, 0] = 0.5
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.experts.down_proj[:, 0] = 0
        layer.post_attention_layernorm.weight[0] = 1
        layer.mlp.gate.weight.zero_()
        layer.mlp.gate.weight[0, 0], layer.mlp.gate.weight[1, 0] = 2, 1


@pytest.mark.slow
@eight_devices
@pytest.mark.parametrize("whole", [True, False])
def test_two_experts_take_every_token(tiny, whole):
    import torch

    folder = tiny("mixtral", edit=favour_two_experts)
    reference, prompt = reference_model(folder), random_prompt(64)
    routed = reference(torch.tensor([prompt["prompt_token_ids"]]), output_router_logits=True)
    assert torch.cat(routed.router_logits).topk(2).indices.unique().tolist() == [0, 1]
    with LLM(folder, **LIMITS | {"max_num_batched_tokens": 64}, **spread(4, whole)) as llm:
        for each in (prompt, random_prompt(1)):
            [output] = llm.generate(each, scored(3, prompt_logprobs=1))
            assert_matches(output, reference)


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
@eight_devices
def test_real_granite_gives_the_greedy_tokens_of_transformers():
    from transformers import AutoTokenizer

    prompts = ["The capital of France is", "def fibonacci(n):"]
    limits = LIMITS | {"max_num_batched_tokens": 4, "max_num_seqs": 4, "max_model_len": 64}
    outputs = []
    for options in ({}, spread(8, True)):
        with LLM(GRANITE, dtype="float32", **limits, **options) as llm:
            outputs += llm.generate(prompts, scored(8))
        gc.collect()  # each copy of the weights takes 5 GiB
    tokenizer, reference = AutoTokenizer.from_pretrained(GRANITE), reference_model(GRANITE)
    assert "Paris" in outputs[0].outputs[0].text
    for output in outputs:
        assert output.prompt_token_ids == tokenizer.encode(output.prompt)
        assert_matches(output, reference)
