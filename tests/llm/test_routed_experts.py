"""Answers come with the experts that transformers' routers choose for their tokens."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from jaxllm import LLM, AsyncLLM, ConfigError, LoRARequest, RequestError, SamplingParams
from tests.conftest import gpu_or_slow
from tests.llm.test_speculation import NGRAM, drafted_by, few_tokens, nearly
from tests.llm.training import tensors_of, trained
from tests.matching import assert_routes_match, random_prompt, reference_routes
from tests.pictures import Seeing, mute_image_tokens, noise, pillow_processor, with_images
from tests.tiny_adapters import ATTENTION, STACKS, reference_with_adapter, write_adapter
from tests.tiny_heads import write_with_mtp
from tests.tiny_models import reference_model
from tests.tiny_towers import MARKS

pytestmark = pytest.mark.usefixtures("only_used_programs")
slow = pytest.mark.slow

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64, "block_size": 4}
LIMITS |= {"dtype": "float32", "num_gpu_blocks_override": 20, "enable_return_routed_experts": True}
ROOMY = LIMITS | {"num_gpu_blocks_override": 200}
PROMPTS = [random_prompt(length, length) for length in (30, 1, 7, 21)]
HOT = SamplingParams(temperature=2, seed=1, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("qwen3_moe"), **LIMITS) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny("qwen3_moe"))


def check(llm, reference, params=HOT, **arguments):
    """Ask for the prompts, and then go on from the first answer, which is in the prefix cache."""
    outputs = llm.generate(PROMPTS[::-1], params, **arguments)
    [first] = llm.generate(PROMPTS[0], params, **arguments)
    turn = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    [later] = llm.generate({"prompt_token_ids": turn}, replace(params, max_tokens=3), **arguments)
    assert later.num_cached_tokens >= 16
    for output in [*outputs, first, later]:
        assert_routes_match(output, reference)


def test_through_chunks_preemption_and_cache_hits(llm, reference):
    before = llm._client.stats().num_preemptions
    check(llm, reference)
    assert llm._client.stats().num_preemptions > before


def test_samples_share_a_prompt_that_is_still_being_computed(llm, reference):
    before = llm._client.stats().num_computed_tokens
    [output] = llm.generate(random_prompt(13, 9), replace(HOT, n=3, max_tokens=4))
    assert llm._client.stats().num_computed_tokens - before == 12 + 3 * 4
    assert_routes_match(output, reference)
    assert output.outputs[0].routed_experts.dtype == np.uint8


def test_a_stop_string_cuts_them_with_the_tokens(llm, reference):
    letters = replace(HOT, allowed_token_ids=llm.get_tokenizer().encode("abcd")[1:], stop="d")
    [output] = llm.generate(PROMPTS[2], replace(letters, n=3, min_tokens=2))
    assert {answer.stop_reason for answer in output.outputs} == {"d"}
    assert_routes_match(output, reference)


@pytest.mark.parametrize(("first", "max_tokens"), [(5, 6), (21, 6), (21, 1)])
def test_the_start_of_a_prompt_can_be_left_out(llm, reference, first, max_tokens):
    params = replace(HOT, max_tokens=max_tokens, routed_experts_prompt_start=first)
    assert_routes_match(llm.generate(PROMPTS[3], params)[0], reference, first)


def test_a_grammar_changes_only_the_tokens(llm, reference):
    params = SamplingParams(seed=0, n=2, structured_outputs={"regex": "[a-z]{9}"})
    for output in llm.generate(PROMPTS, params):
        assert_routes_match(output, reference)


def test_a_stream_has_them_in_its_last_delta(llm):
    *earlier, last = llm.stream(PROMPTS[2], HOT)
    [whole] = llm.generate(PROMPTS[2], HOT)[0].outputs
    assert earlier and all(delta.routed_experts is None for delta in earlier)
    np.testing.assert_array_equal(last.routed_experts, whole.routed_experts)


def test_what_cannot_be_returned_is_refused(llm, tiny, monkeypatch):
    with pytest.raises(ConfigError, match=r"--enable-return-routed-experts needs a mixture"):
        LLM(tiny(), **LIMITS)
    with pytest.raises(RequestError, match="is 8, but the prompt has only 7"):
        llm.generate(PROMPTS[2], SamplingParams(routed_experts_prompt_start=8))
    with pytest.raises(RequestError, match="routed_experts_prompt_start must be"):
        SamplingParams(routed_experts_prompt_start=-1)
    monkeypatch.setattr("jaxllm.frontend.requests.MAX_ROUTES_BYTES", 1000)
    with pytest.raises(RequestError, match="Lower n"):
        llm.generate(PROMPTS[0], SamplingParams(n=100))


def test_a_kept_or_aborted_request_has_those_of_the_weights_that_drew_its_tokens(tiny, reference):
    newer = tiny("qwen3_moe", edit=trained)
    engine = AsyncLLM(tiny("qwen3_moe"), **LIMITS)
    prompt, params = PROMPTS[2]["prompt_token_ids"], replace(HOT, max_tokens=57)

    async def rollout(change):
        outputs = engine.generate(PROMPTS[2], params, "a")
        await anext(outputs)
        await engine.pause_generation(mode="keep")
        await change()
        await engine.resume_generation()
        [answer] = [each async for each in outputs][-1].outputs
        return answer, [*prompt, *answer.token_ids[:-1]]

    try:
        answer, tokens = asyncio.run(rollout(lambda: engine.abort("a")))
        assert answer.finish_reason == "abort"
        expected = reference_routes(reference, tokens)
        np.testing.assert_array_equal(np.sort(answer.routed_experts), expected)
        answer, tokens = asyncio.run(rollout(lambda: engine.update_weights(tensors_of(newer))))
    finally:
        engine.shutdown()
    old, new = (
        (np.sort(answer.routed_experts) == reference_routes(model, tokens)).all(axis=(1, 2))
        for model in (reference, reference_model(newer))
    )
    change = old.argmin()
    assert change >= len(prompt) and new[change:].all() and not new[:change].all()


@slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mixtral", {"sliding_window": 8}),  # a hit has no pages for its first tokens
        ("maverick", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"n_routed_experts": 260}),
        ("qwen3_next", {}),
        ("nemotron_latent", {}),
        ("granitemoehybrid", {}),
        ("gemma4", {}),
    ],
)
def test_each_kind_of_router_and_cache(tiny, family, overrides):
    folder = tiny(family, **overrides)
    with LLM(folder, **ROOMY) as llm:
        check(llm, reference_model(folder))


@slow
@pytest.mark.parametrize(
    "split",
    [
        {"tensor_parallel_size": 3},
        {"tensor_parallel_size": 8, "enable_expert_parallel": True},
        {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
    ],
)
def test_on_several_devices(tiny, split):
    folder = tiny("deepseek_v3")  # whose first stage has no experts
    with LLM(folder, **LIMITS, **split) as llm:
        check(llm, reference_model(folder))


@slow
def test_a_pipeline_on_several_hosts(tiny, reference, on_ranks):
    split = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
    check(on_ranks(tiny("qwen3_moe"), **LIMITS, **split), reference)


@slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_rejected_draft_tokens_leave_none(tiny, tmp_path, method):
    folder, params = tiny("glm4_moe"), HOT
    if method == "ngram":
        folder, config = tiny("glm4_moe", edit=few_tokens), NGRAM
        params = replace(HOT, temperature=0)
    elif method == "draft_model":
        config = drafted_by(tiny("glm4_moe", edit=nearly))
    else:
        config = {"method": "mtp", "num_speculative_tokens": 3}
    served = write_with_mtp(tmp_path / "mtp", folder)[0] if method == "mtp" else folder
    with LLM(served, **LIMITS, speculative_config=config) as llm:
        check(llm, reference_model(folder), params)
        stats = llm._client.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


@slow
def test_a_hit_in_host_memory(tiny, reference):
    with LLM(tiny("qwen3_moe"), **LIMITS, kv_offloading_size=0.01) as llm:
        prompts = [random_prompt(50, seed) for seed in (0, 1, 2, 0)]
        *_, [output] = (llm.generate(each, replace(HOT, max_tokens=3)) for each in prompts)
        assert output.num_cached_tokens == 48 and llm._client.stats().offload.loads.num_bytes
    assert_routes_match(output, reference)


@slow
def test_an_adapter_has_routes_of_its_own(tiny, tmp_path):
    base = tiny("mixtral")
    folder = write_adapter(tmp_path, base, target_modules=ATTENTION, target_parameters=STACKS)
    options = {"enable_lora": True, "fully_sharded_loras": True, "tensor_parallel_size": 2}
    with LLM(base, **ROOMY, **options) as llm:
        check(llm, reference_model(base))
        lora = LoRARequest("a", 1, str(folder))
        check(llm, reference_with_adapter(base, folder), lora_request=lora)


@slow
def test_an_images_tokens_have_routes_too(tiny):
    folder = tiny("qwen3_vl_moe", edit=mute_image_tokens)
    model, text = reference_model(folder), f"See {MARKS['qwen3_vl_moe']['image']} here"
    with LLM(folder, **ROOMY) as llm:
        for image in (noise(30, 17), noise(30, 17, 1), noise(30, 17)):
            [output] = llm.generate(with_images(text, [image]), replace(HOT, max_tokens=4))
            inputs = pillow_processor(folder)(text=text, images=[image], return_tensors="pt")
            assert_routes_match(output, model, run=Seeing(model, inputs))
    assert output.num_cached_tokens >= 8


@gpu_or_slow
def test_a_large_step_has_the_last_layers_too(tiny, reference, monkeypatch):
    monkeypatch.setattr("jaxllm.runtime.compile.programs.MIN_UNFINISHED_TOKENS", 32)
    with LLM(tiny("qwen3_moe"), **ROOMY | {"max_num_batched_tokens": 40}) as llm:
        assert_routes_match(llm.generate(random_prompt(40), HOT)[0], reference)
