"""With `batch_invariant`, no bit of an answer depends on what else the engine is doing."""

import random

import pytest

from jaxllm import LLM, LoRARequest, SamplingParams
from tests.conftest import ON_GPU
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import write_adapter
from tests.tiny_models import reference_model

slow = pytest.mark.slow
LENGTHS = (1, 2, 7, 19, 33, 70, 140)
# On a GPU, memory is left for the next engine.
LIMITS = {"max_model_len": 160, "batch_invariant": True, "num_gpu_blocks_override": 400}


def request(number, adapters=(None,), prompt_logprobs=None):
    """Requests of one length share their first half, and some are sampled."""
    length = LENGTHS[number % len(LENGTHS)]
    stem, own = (random_prompt(length, seed)["prompt_token_ids"] for seed in (0, number))
    params = SamplingParams(
        temperature=number % 3 * 0.6,
        top_p=(1, 0.9)[number % 2],
        seed=number,
        max_tokens=3 + number % 7,
        ignore_eos=True,
        logprobs=None if number % 5 == 4 else 5,
        prompt_logprobs=prompt_logprobs,
    )
    prompt = {"prompt_token_ids": stem[: length // 2] + own[length // 2 :]}
    return prompt, params, adapters[number % len(adapters)]


def answers(llm, requests):
    prompts, params, adapters = map(list, zip(*requests, strict=True))
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    return [(o.outputs[0].token_ids, o.outputs[0].logprobs, o.prompt_logprobs) for o in outputs]


def count_differing(folder, compositions, adapters=(None,), **options):
    """Each request alone, whole and uncached; then in random company, also cut up and cached."""
    options, rng = LIMITS | options, random.Random(0)
    requests = [request(n, adapters, 2 if n % 4 == 3 else None) for n in range(14)]
    differing, cut = 0, {"max_num_batched_tokens": 13, "max_num_seqs": 5, "block_size": 4}
    with LLM(folder, enable_prefix_caching=False, **options) as whole:
        alone = [answers(whole, [each])[0] for each in requests]
        with LLM(folder, **options | cut | {"num_gpu_blocks_override": 44}) as crowded:
            for llm in [whole, crowded] * (compositions // 2):
                chosen = rng.choices(range(len(requests)), k=rng.randint(2, 24))
                together = answers(llm, [requests[n] for n in chosen])
                differing += sum(got != alone[n] for n, got in zip(chosen, together, strict=True))
    return differing


def test_an_answer_is_the_same_alone_batched_chunked_and_cached(tiny):
    assert count_differing(tiny("qwen3"), 6) == 0


@slow
def test_without_the_option_an_answer_depends_on_its_batch(tiny):
    assert count_differing(tiny("qwen3"), 2, batch_invariant=False) > 0


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"dtype": "bfloat16"}),
        ("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("maverick", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
        ("gpt_oss", {"dtype": "bfloat16"}),
        ("gpt_oss", {"tensor_parallel_size": 3, "kv_cache_dtype": "fp8"}),
        ("qwen3_5_moe", {"dtype": "float32"}),
        ("nemotron_h", {"dtype": "bfloat16", "tensor_parallel_size": 3}),
        ("gemma4_text", {"dtype": "float32"}),
        ("llama", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
    ],
)
def test_an_answer_is_invariant_with_other_features(tiny, family, options):
    if ON_GPU and "tensor_parallel_size" in options:
        pytest.skip("needs simulated devices")
    assert count_differing(tiny(family), 8, **options) == 0


@slow
@pytest.mark.parametrize(("family", "devices"), [("mixtral", 1), ("llama", 4)])
def test_an_answer_is_invariant_among_adapters(tiny, tmp_path, family, devices):
    if ON_GPU and devices > 1:
        pytest.skip("needs simulated devices")
    kinds = {1: {}, 2: {"r": 8, "target_modules": ["q_proj", "o_proj", "lm_head"]}}
    adapters = [
        LoRARequest(f"a{n}", n, write_adapter(tmp_path / f"a{n}", tiny(family), seed=n, **kind))
        for n, kind in kinds.items()
    ]
    options = {"enable_lora": True, "max_loras": 2, "fully_sharded_loras": True}
    options |= {"tensor_parallel_size": devices}
    assert count_differing(tiny(family), 8, [None, *adapters], **options) == 0


@slow
def test_speculation_and_scoring_give_the_bits_of_plain_decoding(tiny, monkeypatch):
    """vLLM's variable turns it on too."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    options = {"max_model_len": 160, "num_gpu_blocks_override": 40, "dtype": "float32"}
    draft = {"model": str(tiny()), "num_speculative_tokens": 3}
    with LLM(tiny(), **options) as llm:
        [plain] = llm.generate(random_prompt(9), scored(20))
        text = [*plain.prompt_token_ids, *plain.outputs[0].token_ids]
        [rescored] = llm.generate({"prompt_token_ids": text}, SamplingParams(prompt_logprobs=5))
    with LLM(tiny(), speculative_config=draft, **options) as llm:
        [speculated] = llm.generate(random_prompt(9), scored(20))
    assert_matches(plain, reference_model(tiny()))
    assert (
        speculated.outputs[0].logprobs == plain.outputs[0].logprobs == rescored.prompt_logprobs[9:]
    )


@pytest.mark.gpu
def test_a_real_model_is_invariant_over_200_batches_on_the_kernels(smol):
    assert count_differing(smol, 200, dtype="bfloat16") == 0
