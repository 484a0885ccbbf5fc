"""Every family gives transformers' tokens and logprobs, however the engine gets there."""

import pytest

from jaxllm import LLM, RequestError
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model

YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "gemma3": ("gemma3_text", {}),
    "mistral": ("mistral", {}),
    "ministral": ("ministral", {"layer_types": ["sliding_attention", "full_attention"]}),
    "ministral3": ("ministral3", {}),
    "qwen2": ("qwen2", {}),
    "qwen2-some-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
}
# A quick run has another variant of each, and matches Smol in tests/llm.
COVERED = {"smol", "llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3"}
CHUNK = 64
PROSE = (
    "The sky is blue because air scatters short waves of light more than long ones. At sunset the "
    "light crosses far more air, so most of the blue is lost on the way, and the red is left. "
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name in COVERED))
        for name in ("smol", *VARIANTS)
    ],
)
def folder(request, tiny):
    if request.param == "smol":
        return request.getfixturevalue("smol")
    family, overrides = VARIANTS[request.param]
    return tiny(family, **overrides)


@pytest.fixture(scope="module")
def reference(folder):
    return reference_model(folder)


@pytest.fixture(scope="module")
def engine(folder):
    limits = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 4, "num_gpu_blocks_override": 16}
    with LLM(folder, dtype="float32", max_model_len=256, **limits) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    assert engine.reset_prefix_cache()
    return engine


def prose(llm, length):
    return {"prompt_token_ids": llm.get_tokenizer().encode(PROSE * 8)[:length]}


def test_alone(llm, reference):
    [output] = llm.generate(prose(llm, 21), scored(24, prompt_logprobs=3))
    assert_matches(output, reference)


def test_in_a_mixed_batch(llm, reference):
    prompts = [prose(llm, 40), *map(random_prompt, (1, 7, 8, 9, 33))]
    params = [scored(4 + 3 * i, prompt_logprobs=2 if i % 2 else None) for i in range(len(prompts))]
    for output in llm.generate(prompts, params):
        assert_matches(output, reference)


def test_chunked(llm, reference):
    [output] = llm.generate(prose(llm, 2 * CHUNK + 30), scored(8, prompt_logprobs=1))
    assert_matches(output, reference)


def test_from_the_prefix_cache(llm, reference):
    first = prose(llm, 70)
    llm.generate(first, scored(30))
    llm.generate(random_prompt(100), scored(2))  # churns the pool
    tail = random_prompt(9)["prompt_token_ids"]
    again = {"prompt_token_ids": first["prompt_token_ids"][:40] + tail}
    [output] = llm.generate(again, scored(30))
    assert output.num_cached_tokens == 32
    assert_matches(output, reference)


def test_after_preemption(llm, reference):
    before = llm._client.stats().num_preemptions
    outputs = llm.generate([random_prompt(20, seed) for seed in range(4)], scored(60))
    stats = llm._client.stats()
    # Windows leave room for all four. test_local_attention.py gives them a tighter pool.
    assert stats.num_preemptions > before or getattr(reference.config, "sliding_window", None)
    assert stats.num_free_pages == stats.num_pages
    for output in outputs:
        assert_matches(output, reference)


@pytest.mark.slow
def test_a_pool_of_128_tokens_with_no_prefix_cache(tiny):
    limits = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 8}
    with LLM(tiny(), max_model_len=128, enable_prefix_caching=False, **limits) as llm:
        outputs = llm.generate([random_prompt(40, seed) for seed in range(4)], scored(60))
        stats = llm._client.stats()
        with pytest.raises(RequestError, match=r"200 tokens.*128"):
            llm.generate(random_prompt(200))
        outputs += llm.generate(random_prompt(3), scored(4))
    assert stats.num_preemptions and stats.num_steps < 1000
    assert stats.num_free_pages == stats.num_pages
    for output in outputs:
        assert_matches(output, reference_model(tiny()))
