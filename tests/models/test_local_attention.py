"""Local layers give back their pages, and every answer is still transformers' own."""

import math

import pytest

from jaxllm import LLM, ConfigError, GenerationError
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model

PAGE = 4
LIMITS = {"block_size": PAGE, "max_num_batched_tokens": 16, "max_num_seqs": 4, "max_model_len": 128}
# Five full layers and four windows, whose group is then short of a layer.
MIXED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 5}
# With the fewest pages, for all layers, that hold one request of 128 tokens.
MODELS = {
    "windows": ("mistral", {}, 3),
    "mixed": ("qwen3", MIXED | {"num_hidden_layers": 9}, 18),
    "chunks": ("maverick", {}, 11),
    "gemma": ("gemma3_text", {"tie_word_embeddings": False}, 13),
}


def poison_token_5(model):
    model.get_input_embeddings().weight[5] = math.nan
    model.lm_head.weight[5] = 0  # so that no other request generates it


@pytest.fixture(
    scope="module",
    params=[
        "chunks",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("windows", "mixed", "gemma")),
    ],
)
def model(request, tiny):
    family, overrides, fewest = MODELS[request.param]
    folder = tiny(family, edit=poison_token_5, **overrides)
    return folder, reference_model(folder), fewest


def start(folder, pages, **options):
    return LLM(folder, dtype="float32", num_gpu_blocks_override=pages, **LIMITS, **options)


@pytest.fixture(scope="module")
def engine(model):
    folder, _, fewest = model
    with start(folder, fewest + 4) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    assert engine.reset_prefix_cache()
    yield engine
    stats = engine._client.stats()
    assert stats.num_free_pages == stats.num_pages


def with_tail(prompt, length):
    tail = random_prompt(3, seed=length)["prompt_token_ids"]
    return {"prompt_token_ids": prompt["prompt_token_ids"][:length] + tail}


def check_past_the_span(llm, reference):
    prompts = [random_prompt(length) for length in (7, 8, 9, 70)]
    outputs = llm.generate(prompts, scored(30))
    outputs += llm.generate(random_prompt(90), scored(2))
    outputs += llm.generate(with_tail(prompts[-1], 40), scored(30))
    assert outputs[-1].num_cached_tokens == 0
    for output in outputs:
        assert_matches(output, reference)


def test_past_the_span_and_after_the_pool_is_churned(llm, model):
    check_past_the_span(llm, model[1])


@pytest.mark.slow
def test_gemma_with_no_prefix_cache(tiny):
    family, overrides, fewest = MODELS["gemma"]
    with start(folder := tiny(family, **overrides), fewest + 4, enable_prefix_caching=False) as llm:
        check_past_the_span(llm, reference_model(folder))


def test_a_hit_reads_pages_that_were_released_but_not_overwritten(llm, model):
    first = random_prompt(23)
    llm.generate(first, scored(2))
    [output] = llm.generate(with_tail(first, 16), scored(30))
    assert output.num_cached_tokens == 16
    assert_matches(output, model[1])


def test_requests_that_do_not_fit_together_all_finish(llm, model):
    before = llm._client.stats().num_preemptions
    outputs = llm.generate([random_prompt(3, seed) for seed in range(4)], scored(60))
    assert llm._client.stats().num_preemptions > before
    for output in outputs:
        assert_matches(output, model[1])


def test_pages_that_held_a_nan_serve_other_groups(llm, model):
    bad = {"prompt_token_ids": [5, 9, 5] * 20}
    with pytest.raises(GenerationError, match="NaN") as failure:
        llm.generate([random_prompt(9), bad], scored(20))
    beside, failed = failure.value.outputs
    assert failed is None
    for output in [beside, *llm.generate([random_prompt(21, seed) for seed in (1, 2)], scored(20))]:
        assert_matches(output, model[1])


@pytest.mark.slow
def test_the_smallest_pool_serves_the_longest_request_with_no_prefix_cache(model):
    folder, reference, fewest = model
    with pytest.raises(ConfigError, match=f"--num-gpu-blocks-override {fewest}\\b"):
        start(folder, fewest - 1)
    with start(folder, fewest, enable_prefix_caching=False, tensor_parallel_size=2) as llm:
        [output] = llm.generate(random_prompt(70), scored(58, prompt_logprobs=1))
    assert len(output.outputs[0].token_ids) == 58
    assert_matches(output, reference)
