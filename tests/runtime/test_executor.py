"""What must hold while a model serves."""

import math
from contextlib import closing

import jax
import numpy as np
import pytest

from jaxllm import LLM, EngineError, GenerationError, SamplingParams
from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.runtime.compile.calling import Call
from jaxllm.runtime.start import create_executor
from tests.matching import assert_matches, log_softmax, random_prompt, reference_logits, scored
from tests.tiny_adapters import LINEARS, write_adapter
from tests.tiny_models import reference_model

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}


@pytest.mark.slow  # the short soak counts compilations too
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_nothing_compiles_after_warm_up(tiny, family, devices, tmp_path):
    if jax.device_count() < devices:
        pytest.skip("needs two devices")
    lora = {"enable_lora": True, "max_lora_rank": 24, "fully_sharded_loras": devices > 1}
    options = EngineOptions(
        model=tiny(family), tensor_parallel_size=devices, max_model_len=64, **lora, **LIMITS
    )
    base, text_only = tiny(family), {"exclude_modules": ".*vision.*"}
    folders = [
        write_adapter(tmp_path / "small", base, r=2, **text_only),
        write_adapter(
            tmp_path / "all", base, r=20, target_modules=[*LINEARS, "lm_head"], **text_only
        ),
    ]
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9, "top_k": 5, "min_p": 0.01},
        {"presence_penalty": 1, "logit_bias": {7: 1}, "min_tokens": 1},
        {"logprobs": 2, "prompt_logprobs": 2},
        {"structured_outputs": {"regex": "[a-z]+"}},
    ]
    rng, events = np.random.default_rng(0), []

    def listen(name, *_, **__):
        events.append(name)

    def prompt(length):
        if family == "gemma3" and length < 30:
            image = rng.integers(0, 256, (length + 4, 30, 3), np.uint8)
            return {
                "prompt": "a" * length + "<start_of_image>",
                "multi_modal_data": {"image": image},
            }
        return {"prompt_token_ids": [9] * length}  # some hit the cache

    with Client.in_thread(frontend := Frontend(resolve(options)), warm_up=True) as client:
        jax.monitoring.register_event_duration_secs_listener(listen)
        adapters = [None, *(client.adapters.load(path.name, str(path)) for path in folders)]
        lengths = [1, 63, *rng.integers(1, 64, 48)]
        for batch in np.split(lengths, np.cumsum(np.resize([1, 2, 3, 4, 6], 15))):
            generations = [
                frontend.start(
                    frontend.prompt(prompt(length)),
                    SamplingParams(max_tokens=4, **rng.choice(kinds)),
                    adapter=adapters[rng.integers(3)],
                )
                for length in batch
            ]
            list(client.stream(generations))
            assert all(generation.finished for generation in generations)
        while_serving = list(events)
        jax.jit(lambda x: x + 1)(1)
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not while_serving
    assert any("compile" in name for name in events), "the listener hears nothing"


def poison_token_5(model):
    model.model.embed_tokens.weight[5] = math.nan
    model.lm_head.weight[5] = 0  # so that no other request generates it


def test_a_nan_fails_its_own_request_and_spoils_no_page(tiny):
    folder = tiny(edit=poison_token_5)
    stem = random_prompt(20)["prompt_token_ids"]
    bad = {"prompt_token_ids": [*stem, 5, *random_prompt(100)["prompt_token_ids"]]}
    limits = LIMITS | {"max_num_batched_tokens": 64}
    with LLM(folder, dtype="float32", **limits) as llm:
        with pytest.raises(GenerationError, match="NaN") as failure:
            llm.generate([bad, {"prompt_token_ids": stem}, random_prompt(9)], scored(8))
        failed, *beside = failure.value.outputs
        after = llm.generate([random_prompt(50, seed) for seed in range(4)], scored(8))
    assert failed is None
    assert beside[0].num_cached_tokens == 16  # written in the same chunk as the NaN
    for output in beside + after:
        assert_matches(output, reference_model(folder))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_half_precision_is_as_close_to_float32_as_transformers_own(tiny, dtype):
    ids = random_prompt(200)["prompt_token_ids"]
    with LLM(tiny(), dtype=dtype, **LIMITS) as llm:
        [output] = llm.generate({"prompt_token_ids": ids}, scored(1, prompt_logprobs=0))
    ours = [
        at[token].logprob for at, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    exact, theirs = (
        log_softmax(reference_logits(reference_model(tiny(), kind), ids))[range(199), ids[1:]]
        for kind in ("float32", dtype)
    )
    assert 1e-5 < np.abs(ours - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


def test_a_step_that_runs_out_of_memory_names_the_flags_to_lower(tiny, monkeypatch):
    def allocate_too_much(*_):
        jax.numpy.zeros(2**46, "uint8").block_until_ready()

    with LLM(tiny(), **LIMITS) as llm:
        monkeypatch.setattr(Call, "__call__", allocate_too_much)
        with pytest.raises(EngineError, match=r"--gpu-memory-util.*--max-num-batched-tokens"):
            llm.generate("a")


@pytest.mark.parametrize(("kv_heads", "cache"), [(1, "auto"), (2, "fp8")])
def test_a_step_never_copies_the_cache(tiny, kv_heads, cache):
    limits = LIMITS | {"num_gpu_blocks_override": 8192, "kv_cache_dtype": cache}
    options = EngineOptions(model=str(tiny(num_key_value_heads=kv_heads)), **limits)
    with closing(create_executor(resolve(options))) as executor:
        used = executor.stages[0].compiler["forward_1"].memory_analysis()
        assert (
            used.temp_size_in_bytes < executor.stages[0].device_memory().state.caches[0].nbytes / 2
        )
