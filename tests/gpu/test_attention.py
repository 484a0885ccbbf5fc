"""Attention's schedules on a GPU: within an engine, and over the longest contexts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.runtime.devices.layouts import describe_gpu
from jaxllm.runtime.step import schedules
from tests.kernels.cases import attention_case, invariant, planned_attention
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model

pytestmark = pytest.mark.gpu

LIMITS = {"max_num_seqs": 64, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 1024}
WINDOWS = {"use_sliding_window": True, "sliding_window": 500, "max_window_layers": 1}


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("qwen2", WINDOWS)])
def test_requests_that_share_prefixes_match_transformers(tiny, monkeypatch, family, shape):
    """All requests share a system prompt, and some a conversation. Decoding crosses a tile."""
    folder, common, plan = (
        tiny(family, max_position_embeddings=2048, **shape),
        [0],
        schedules.plan_attention,
    )

    def recorded(form, runs, sight):
        common.append(0 if runs.common is None else runs.common.max())
        return plan(form, runs, sight)

    monkeypatch.setattr(schedules, "plan_attention", recorded)
    system, talk = (random_prompt(length)["prompt_token_ids"] for length in (600, 400))
    prompts = [
        {"prompt_token_ids": system + talk * (n % 2) + random_prompt(3 + 2 * n)["prompt_token_ids"]}
        for n in range(48)
    ]
    with LLM(folder, dtype="float32", enforce_eager=True, **LIMITS) as llm:
        outputs = llm.generate([*prompts, random_prompt(1500)], scored(70))
    assert max(common) == 992
    reference = reference_model(folder)
    for output in outputs[::4] + outputs[1::4]:
        assert_matches(output, reference)


@pytest.mark.parametrize("parts", ["", "fp8"])
@pytest.mark.parametrize(
    "runs",
    [
        [(131_000, 1), *[(900, 1)] * 3],
        [(131_000, 64)],
        [(131_000, 1), *[(131_010, 1, 130_000)] * 11],
    ],
    ids=["beside short ones", "a turn", "a shared prefix"],
)
def test_splitting_128k_keys_adds_no_error(runs, parts):
    """Compare its error from float32 with the batch-invariant kernel's, which never splits."""
    tokens = sum(run[1] for run in runs)
    arrays, options = attention_case(
        runs, tokens, 4, 1, 128, "float16" if parts else "bfloat16", parts
    )
    gpu = describe_gpu(jax.devices()[0])
    exact, split, whole = (
        np.asarray(jax.jit(partial(attend, **options))(**arrays), np.float64)
        for attend in (
            partial(planned_attention, gpu=None, dtype=jnp.float32),
            partial(planned_attention, gpu=gpu),
            partial(invariant(planned_attention), gpu=gpu),
        )
    )
    errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in (split, whole)]
    print(f"Relative errors, split and whole: {errors[0]:.2e}, {errors[1]:.2e}")
    assert errors[0] <= 1.1 * errors[1] < 8e-3
