"""Each Triton kernel against its XLA reference: on a GPU, or in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import dense_attention
from pallas_kernels.attention.dense import packed_attention
from pallas_kernels.attention.planner import Runs
from pallas_kernels.linear import linear
from pallas_kernels.lora import adapted_embedding, adapted_linear
from pallas_kernels.lora_pool.segments import segment
from pallas_kernels.norm import rms_norm
from pallas_kernels.page_table import record_pages
from pallas_kernels.rope_cache import rotate_and_cache
from pallas_kernels.sampling import sample
from pallas_kernels.target import Gpu
from tests.kernels.cases import (
    GEMMA_SHAPES,
    attention_case,
    biased_routes,
    check_non_finite_patches,
    check_non_finite_tokens,
    embedding_case,
    experts_case,
    invariant,
    linear_case,
    lora_case,
    norm_case,
    normal,
    packed_adapted_linear,
    packed_linear,
    packed_tower_case,
    page_table_case,
    planned_attention,
    rope_case,
    routed_experts,
    routing_case,
    sampling_case,
    scaled_routing_case,
    tower_case,
)
from tests.kernels.products import Dense

pytest.importorskip("triton", reason="Triton is for Linux only")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The relative error of the whole result: a few roundings to the type.
# For FP8 bytes, that of a few values which lay at a tie, and were rounded the other way.
TOLERANCE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3, "uint8": 1e-3, "int32": 0}

ONE = [(700, 1)]
FEW = [(0, 1), (15, 1), (300, 1), (70, 9), (0, 3)]
MIXED = [(130, 1), (64, 1), (0, 70), (200, 33), (17, 1), (0, 2)]
MANY = [(37 * i % 500, 1) for i in range(90)] + [(1000, 300), (0, 513)]
LONG = [(419, 1), (420, 1), (400, 45)]
IMAGES = [(9, 1), (50, 100), (0, 9)]
# Twelve share 600 tokens, and some of those 320 more. The last two have a prefix of their own.
FORKS = [(610, 1), *((640 + 7 * i, 1, 600) for i in range(6)), (930, 1, 600)]
FORKS += [(925 + i, 1 + i, 920) for i in range(4)] + [(300, 1), (290, 2, 280)]
RANKS = [3, 0, 16, 37]

# Small and awkward: these also run in the interpreter.
SMALL = [
    (linear, linear_case, 1, 72, 259, "float32", "norm float32"),
    (linear, linear_case, 1, 1100, 21, "float16", "norm bias gated"),
    (linear, linear_case, 1, 128, 40, "float32", "residual"),
    (linear, linear_case, 3, 200, 104, "float32", "norm bias gated"),
    (linear, linear_case, 16, 104, 72, "float16", "norm bias residual"),
    (adapted_linear, lora_case, 1, [5], 72, (40, 12, 12), "float32", "norm bias"),
    (adapted_linear, lora_case, 1, RANKS, 4200, (9, 9), "float16", "norm gated"),
    (adapted_linear, lora_case, 1, [80], 72, (21,), "float32", "norm float32"),
    (adapted_linear, lora_case, 1, [2], 16500, (3,), "float32", "residual"),
    (adapted_linear, lora_case, 1, [4, 0], 72, (5,), "float32", ""),
    (adapted_linear, lora_case, 1, [20], 72, (21,), "float32", "norm a-window"),
    (adapted_linear, lora_case, 1, RANKS, 40, (64,), "float32", "b-window"),
    (adapted_linear, lora_case, 21, RANKS, 600, (300, 24, 24), "float32", "norm bias"),
    (adapted_linear, lora_case, 90, RANKS, 128, (264, 264), "float16", "norm gated a-window"),
    (adapted_linear, lora_case, 530, [1, 17], 104, (72,), "float32", "residual b-window"),
    (routed_experts, experts_case, 1, 3, 3, RANKS, 72, 40, "float32", "window"),
    (routed_experts, experts_case, 40, 2, 2, [3, 17], 72, 40, "float32"),
    (adapted_embedding, embedding_case, 40, RANKS, 259, 72, "float32"),
    (rotate_and_cache, rope_case, 1, 6, 2, 24, "float32", "norm"),
    (rotate_and_cache, rope_case, 21, 3, 1, 64, "float16", "", 4),
    (rotate_and_cache, rope_case, 21, 4, 2, 24, "float32", "interleaved norm unit"),
    (planned_attention, attention_case, ONE, 1, 3, 1, 64, "float16"),
    (planned_attention, attention_case, FEW, 16, 3, 1, 24, "float32", "", 100),
    (planned_attention, attention_case, MIXED, 128, 6, 2, 24, "float32"),
    (planned_attention, attention_case, MIXED, 128, 7, 1, 32, "float16", "", 8, 128),
    (planned_attention, attention_case, LONG, 64, 8, 1, 24, "float32", "", 200),
]
# One run in the interpreter is enough for these.
SMALL_ONCE = [
    (sample, sampling_case, 96, 259),
    (record_pages, page_table_case, 1, (1, 1)),
    (record_pages, page_table_case, 150, (1, 1), (4, 1), (1, 2), (2, 2)),
    (biased_routes, routing_case, 5, 12, 3, 4, 2),
    (biased_routes, routing_case, 3, 40, 8, 1, 1),
    (rotate_and_cache, rope_case, 5, 3, 1, 24, "float32", "partial norm"),
    (rotate_and_cache, rope_case, 5, 3, 1, 16, "float32", "partial interleaved"),
    (rotate_and_cache, rope_case, 5, 3, 2, 24, "float32", "norm values"),
    (rotate_and_cache, rope_case, 5, 4, 2, 24, "float32", "norm values only-qk"),
    (rotate_and_cache, rope_case, 5, 4, 2, 24, "float32", "norm only-q"),
    (biased_routes, scaled_routing_case, 3, 40, 8),
    (linear, linear_case, 1, 72, 5, "float32", "gated gelu"),
    (planned_attention, attention_case, [(60, 9)], 10, 2, 1, 24, "float32", "images", 4),
    (planned_attention, attention_case, FORKS, 32, 4, 1, 16, "float32"),
    (planned_attention, attention_case, FORKS, 48, 4, 1, 16, "float32", "", 500),
    (dense_attention, tower_case, 2, 129, 2, 88, "float16"),
    (packed_linear, linear_case, 1, 4201, 5, "bfloat16", "norm bias gated"),
    (packed_linear, linear_case, 1, 128, 21, "bfloat16", "float32"),
    (packed_linear, linear_case, 3, 512, 70, "bfloat16", "norm gated"),
    (packed_linear, linear_case, 20, 300, 37, "bfloat16", "bias residual"),
    (packed_linear, linear_case, 1, 1152, 5, "bfloat16", "wide-norm gated gelu"),
    (packed_adapted_linear, lora_case, 1, [5], 72, (24, 24), "bfloat16", "norm gated"),
    (packed_adapted_linear, lora_case, 5, RANKS, 72, (40,), "bfloat16", "bias residual"),
    (rms_norm, norm_case, 1, 1152, "float16", "wide-norm residual"),
    (invariant(rms_norm), norm_case, 3, 72, "float32", "norm residual"),
    # Few rows and many inputs, which are then split.
    (packed_linear, linear_case, 5, 1700, 37, "bfloat16", "norm bias gated"),
    (packed_linear, linear_case, 17, 1792, 70, "bfloat16", "bias residual"),
    (linear, linear_case, 5, 900, 37, "float16", "norm bias gated gelu"),
    (linear, linear_case, 17, 448, 70, "float32", "bias residual"),
    (invariant(linear), linear_case, 2, 200, 40, "float32", "norm bias gated"),
    (planned_attention, attention_case, [(130, 1), (0, 20)], 24, 4, 2, 16, "float32", "sinks"),
    (routed_experts, experts_case, 1, 2, 2, [3], 72, 24, "float32", "bias clamped"),
]
# More of what Gemma 3 and vision towers add, which only the slow tests interpret.
SMALL_GEMMA = [
    (linear, linear_case, 1, 72, 5, "float16", "wide-norm"),
    (linear, linear_case, 3, 72, 40, "float16", "wide-norm gated gelu"),
    (adapted_linear, lora_case, 1, [2], 72, (5, 5), "float16", "wide-norm gated gelu"),
    (adapted_linear, lora_case, 5, [3], 72, (24, 24), "float32", "gated gelu"),
    (rotate_and_cache, rope_case, 3, 4, 1, 256, "float16", "wide-norm"),
    (planned_attention, attention_case, ONE, 1, 2, 1, 256, "float16"),
    (planned_attention, attention_case, IMAGES, 128, 4, 1, 24, "float32", "images"),
    (planned_attention, attention_case, IMAGES, 128, 2, 1, 256, "float16", "images", 40),
    (planned_attention, attention_case, FEW, 16, 8, 1, 512, "float16", "", None, 32),
    (planned_attention, attention_case, FEW, 16, 4, 2, 24, "float32", "", None, 24),
    (dense_attention, tower_case, 1, 64, 2, 72, "float32"),
    (dense_attention, tower_case, 1, 37, 3, 12, "float32"),
    (packed_attention, packed_tower_case, [4, 64, 36, 200, 1, 128], 2, 72, "float16"),
    (packed_attention, packed_tower_case, [70, 9, 16], 1, 12, "float32"),
    (invariant(planned_attention), attention_case, LONG, 64, 8, 1, 24, "float32", "", 200),
    (invariant(planned_attention), attention_case, IMAGES, 128, 4, 1, 24, "float32", "images", 40),
    (invariant(adapted_linear), lora_case, 21, RANKS, 600, (24, 24), "float32", "norm gated"),
    (invariant(routed_experts), experts_case, 40, 2, 2, [3, 17], 72, 40, "float32"),
]
# What gpt-oss adds. On many multiprocessors, contexts are split and a sink must count only once.
SMALL_GPT_OSS = [
    (planned_attention, attention_case, ONE, 1, 8, 1, 64, "float16", "sinks"),
    (planned_attention, attention_case, FEW, 16, 6, 2, 24, "float32", "sinks fp8", 100),
    (planned_attention, attention_case, MIXED, 160, 6, 2, 24, "float32", "sinks"),
    (planned_attention, attention_case, LONG, 64, 8, 1, 24, "float32", "sinks", 200),
    (planned_attention, attention_case, FORKS, 32, 4, 1, 16, "float32", "sinks"),
    (planned_attention, attention_case, FORKS, 48, 4, 1, 16, "float32", "sinks", 500),
    (invariant(planned_attention), attention_case, LONG, 64, 8, 1, 24, "float32", "sinks", 200),
    (routed_experts, experts_case, 40, 2, 2, [3, 17], 72, 40, "float32", "bias clamped window"),
    (linear, linear_case, 1, 72, 40, "float32", "norm bias gated clamped"),
    (linear, linear_case, 5, 900, 37, "float32", "norm bias gated clamped"),
    (packed_linear, linear_case, 3, 512, 70, "bfloat16", "bias gated clamped"),
    (linear, linear_case, 1, 72, 40, "float32", "norm relu2"),
    (linear, linear_case, 5, 72, 37, "float32", "norm relu2"),
    (linear, linear_case, 5, 900, 37, "float32", "norm relu2"),
    (packed_linear, linear_case, 3, 512, 70, "bfloat16", "norm relu2"),
    (adapted_linear, lora_case, 1, [3], 72, (40,), "float32", "norm relu2"),
    (adapted_linear, lora_case, 9, [3, 17], 72, (40,), "float32", "norm relu2"),
    (routed_experts, experts_case, 20, 2, 2, [3], 72, 40, "float32", "relu2"),
]
REAL_GPT_OSS = [
    *(
        (planned_attention, attention_case, runs, tokens, heads, kv_heads, 64, *rest)
        for heads, kv_heads in [(64, 8), (24, 3), (8, 1)]
        for runs, tokens in [(ONE, 1), (FORKS, 32), (MANY, 1024)]
        for rest in [("bfloat16", "sinks"), ("bfloat16", "sinks", 128), ("float16", "sinks fp8")]
    ),
    (routed_experts, experts_case, 1, 4, 8, [16], 2880, 960, "bfloat16", "bias clamped"),
    (routed_experts, experts_case, 64, 4, 8, RANKS, 2880, 360, "bfloat16", "bias clamped"),
]
REAL_GEMMA = [
    *(
        case
        for hidden, mlp, heads, kv_heads, dim, window in GEMMA_SHAPES
        for runs, tokens in [(ONE, 1), (FEW, 16), (MANY, 1024)]
        for attention in [(planned_attention, attention_case, runs, tokens, heads, kv_heads, dim)]
        for case in [
            (linear, linear_case, tokens, hidden, mlp, "bfloat16", "wide-norm gated gelu"),
            (rotate_and_cache, rope_case, tokens, heads, kv_heads, dim, "bfloat16", "wide-norm"),
            (*attention, "bfloat16", "images"),
            (*attention, "bfloat16", "images", window),
            (*attention, "float16", "fp8", window),
        ]
    ),
    # Gemma 4's full layers, whose pages have 8 tokens in the larger models.
    *(
        (planned_attention, attention_case, runs, tokens, heads, kv_heads, 512, *rest)
        for heads, kv_heads in [(16, 2), (32, 4), (8, 2)]
        for runs, tokens in [(ONE, 1), (FORKS, 32), (MANY, 1024)]
        for rest in [("bfloat16", "", None, 8), ("bfloat16",), ("float16", "fp8", None, 8)]
    ),
    (rotate_and_cache, rope_case, 70, 16, 2, 512, "bfloat16", "norm values only-qk"),
    (rotate_and_cache, rope_case, 1, 8, 2, 256, "bfloat16", "norm only-q"),
    (biased_routes, scaled_routing_case, 64, 128, 8),
    (packed_linear, linear_case, 1, 1152, 6912, "bfloat16", "wide-norm gated gelu"),
    (dense_attention, tower_case, 1, 4096, 16, 72, "bfloat16"),
    (dense_attention, tower_case, 3, 1025, 16, 88, "bfloat16"),
    (packed_attention, packed_tower_case, [4096, 252, 32768, 4], 16, 72, "bfloat16"),
    (packed_attention, packed_tower_case, [64, 64, 48, 16, 12] * 40, 16, 80, "bfloat16"),
    (packed_attention, packed_tower_case, [12100, 44], 16, 64, "bfloat16"),
    (sample, sampling_case, 1, 262144),
    (sample, sampling_case, 128, 262208),
]
# (query heads, KV heads, MLP width) on one device, for Llama-3.1-8B at TP 1, 3 and 8.
SHARDS = [(32, 8, 14336), (12, 3, 4800), (4, 1, 1792)]
REAL = [
    case
    for heads, kv_heads, mlp in SHARDS
    for tokens, norm in [(1, ""), (8, "norm")]
    for case in [
        (linear, linear_case, tokens, 4096, (heads + 2 * kv_heads) * 128, "bfloat16", "norm"),
        (linear, linear_case, tokens, 4096, mlp, "bfloat16", "norm gated"),
        (linear, linear_case, tokens, mlp, 4096, "bfloat16", "residual"),
        (packed_linear, linear_case, tokens, 4096, mlp, "bfloat16", "norm gated"),
        (packed_linear, linear_case, tokens, mlp, 4096, "bfloat16", "residual"),
        (rotate_and_cache, rope_case, tokens**3, heads, kv_heads, 128, "bfloat16", norm),
    ]
] + [
    *(
        (planned_attention, attention_case, runs, tokens, heads, kv_heads, 128, "bfloat16")
        for heads, kv_heads, _ in SHARDS
        for runs, tokens in [(ONE, 1), (FEW, 16), (MANY, 1024), (FORKS, 32), (FORKS, 64)]
    ),
    (planned_attention, attention_case, MANY, 1024, 9, 3, 64, "bfloat16", "", 128),
    (biased_routes, routing_case, 64, 256, 8, 8, 4),
    (rotate_and_cache, rope_case, 70, 24, 8, 128, "bfloat16", "partial norm"),
    (planned_attention, attention_case, LONG, 96, 32, 8, 128, "bfloat16", "", 200),
    (planned_attention, attention_case, MIXED, 256, 32, 8, 128, "bfloat16"),
    (packed_linear, linear_case, 2, 4200, 4100, "bfloat16", "norm bias"),
    (packed_linear, linear_case, 64, 4096, 14336, "bfloat16", "norm gated"),
    (packed_linear, linear_case, 64, 14336, 4096, "bfloat16", "residual"),
    (planned_attention, attention_case, MANY, 1024, 5, 1, 128, "bfloat16", "chunked", 384),
    (rotate_and_cache, rope_case, 70, 40, 8, 128, "bfloat16", "interleaved unit"),
    (planned_attention, attention_case, MANY, 1024, 8, 2, 128, "float32"),
    *(
        (
            adapted_linear,
            lora_case,
            tokens,
            ranks,
            width,
            outputs,
            "bfloat16",
            parts + cut * full,
        )
        for (heads, kv_heads, mlp), full in zip(SHARDS, (False, False, True), strict=True)
        for tokens, ranks in [(1, [16]), (200, [16, 8, 64]), (1024, [256, 1])]
        for width, outputs, parts, cut in [
            (4096, (heads * 128, kv_heads * 128, kv_heads * 128), "norm", " a-window"),
            (4096, (mlp, mlp), "norm gated", " a-window"),
            (mlp, (4096,), "residual", " b-window"),
        ]
    ),
    (adapted_linear, lora_case, 4, [16], 4096, (16032,), "float32", "norm float32"),
    (adapted_linear, lora_case, 1, [16], 4096, (1792, 1792), "bfloat16", "fp8 norm gated"),
    (adapted_linear, lora_case, 200, [16, 8], 1792, (4096,), "bfloat16", "fp8 residual"),
    (routed_experts, experts_case, 1, 8, 16, [16, 24], 2048, 768, "bfloat16", "fp8"),
    (routed_experts, experts_case, 64, 8, 16, RANKS, 2048, 768, "bfloat16"),
    (routed_experts, experts_case, 700, 1, 4, [16, 8], 5120, 1024, "bfloat16", "fp8 gates-input"),
    (routed_experts, experts_case, 300, 2, 8, [8, 0], 2048, 96, "bfloat16", "window"),
    (adapted_embedding, embedding_case, 200, [16, 8], 16032, 4096, "bfloat16"),
    (sample, sampling_case, 1, 128256),
    (sample, sampling_case, 128, 128256),
]
# These differ before sm_89, and run both ways.
SMALL_FP8 = [
    (rotate_and_cache, rope_case, 21, 4, 2, 24, "float32", "fp8 nope temperature"),
    (planned_attention, attention_case, FEW, 16, 3, 1, 24, "float32", "fp8"),
    (planned_attention, attention_case, LONG, 64, 5, 1, 32, "float16", "fp8 chunked", 210),
]
REAL_FP8 = [
    (rotate_and_cache, rope_case, 1, 5, 1, 128, "bfloat16", "fp8 interleaved unit"),
    (rotate_and_cache, rope_case, 512, 32, 4, 128, "bfloat16", "fp8 norm temperature"),
    (planned_attention, attention_case, ONE, 1, 32, 4, 128, "float16", "fp8"),
    (planned_attention, attention_case, MANY, 1024, 40, 8, 128, "bfloat16", "fp8"),
    (planned_attention, attention_case, FORKS, 64, 32, 8, 128, "float16", "fp8", 700),
    (planned_attention, attention_case, MANY, 1024, 5, 1, 128, "float16", "fp8 chunked", 384),
    (planned_attention, attention_case, MANY, 1024, 16, 8, 64, "bfloat16", "fp8", 200),
]


def name(case):
    return "-".join([case[0].__name__, *(str(v) for v in case[2:] if not isinstance(v, list))])


def widen(array):
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def check(case, run, gpu):
    operation, build, *shape = case
    arrays, options = build(*shape)
    results = run(partial(operation, gpu=gpu, **options))(**arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda array: widen(np.asarray(array)), arrays)
        expected = jax.jit(partial(operation, gpu=None, **options))(**wide)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        tolerance = TOLERANCE[got.dtype.name]
        if got.dtype == np.uint8:
            got, want = (np.asarray(array).view(jnp.float8_e4m3fn) for array in (got, want))
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


def check_packed_logits(shape, run, gpu):
    """Several tokens are rounded to bfloat16 after the norm, which a float32 result shows.

    The reference starts from the norm kernel's result, since even one other rounding would show.
    """
    arrays, options = linear_case(*shape, "bfloat16", "norm float32")
    got = np.asarray(run(partial(packed_linear, gpu=gpu, **options))(**arrays), np.float64)
    normed = run(partial(rms_norm, eps=options["eps"], gpu=gpu))(arrays["x"], arrays["norm"])
    want = np.asarray(normed, np.float64) @ np.asarray(arrays["weight"], np.float64).T
    assert np.linalg.norm(got - want) <= TOLERANCE["float32"] * np.linalg.norm(want)


@pytest.fixture
def gpu():
    (device, *_) = jax.devices()
    return Gpu(int(device.compute_capability.replace(".", "")), device.core_count)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    SMALL + REAL + SMALL_ONCE + SMALL_GEMMA + REAL_GEMMA + SMALL_GPT_OSS + REAL_GPT_OSS,
    ids=name,
)
def test_kernel_matches_reference_on_the_gpu(case, gpu):
    check(case, jax.jit, gpu)


@pytest.mark.gpu
def test_packed_logits_lose_nothing_after_the_norm(gpu):
    check_packed_logits((40, 1152, 9001), jax.jit, gpu)


@pytest.fixture(params=["own", "a100"])
def each_gpu(request, gpu):
    """An A100's kernels also run on any later GPU."""
    return gpu if request.param == "own" else replace(gpu, compute_capability=80)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SMALL_FP8 + REAL_FP8, ids=name)
def test_fp8_cache_kernel_matches_reference_on_the_gpu(case, each_gpu):
    check(case, jax.jit, each_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("parts", ["", "fp8"])
def test_kernels_keep_a_non_finite_token_to_the_queries_that_see_it(parts, each_gpu):
    check_non_finite_tokens("bfloat16", parts, jax.jit, each_gpu)


def check_chunks_and_single_tokens_agree(run, gpu, window, shape, parts=""):
    """Compare the last 70 tokens of 330 as one chunk, and with the first 9 each as a decode."""
    arrays, options = attention_case([(260, 70)], 128, *shape, parts, window)
    attend, batch = partial(invariant(planned_attention), gpu=gpu, **options), arrays["batch"]
    whole = run(attend)(**arrays)
    apart = Runs(options["runs"].slots.repeat(10), 260 + np.arange(10), np.array([1] * 9 + [61]))
    table = jnp.tile(batch.page_table, (5, 1))  # there are no more runs than slots
    split = run(partial(attend, runs=apart))(**arrays | {"batch": batch._replace(page_table=table)})
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(split, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("shape", [(32, 8, 128, "bfloat16"), (4, 1, 256, "bfloat16")])
def test_invariant_attention_gives_the_same_bits_in_a_chunk_and_alone(window, shape, each_gpu):
    check_chunks_and_single_tokens_agree(jax.jit, each_gpu, window, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_sinks_keep_attention_invariant(window, each_gpu):
    check_chunks_and_single_tokens_agree(
        jax.jit, each_gpu, window, (64, 8, 64, "bfloat16"), "sinks"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["", "channel", "block", "block unrounded", "int4/128"])
def test_an_invariant_product_gives_the_same_bits_in_any_tile(form, each_gpu):
    case = Dense(4096, 4096, 3072, "bfloat16", f"norm gated {form}")
    run, arrays = jax.jit(partial(invariant(Dense.run), each_gpu, self=case)), case.arrays()
    whole = np.asarray(run(**arrays))
    for tokens in (2, 32, 64, 128, 256, 1024):
        some = run(**arrays | {"x": arrays["x"][-tokens:]})
        np.testing.assert_array_equal(some, whole[-tokens:])


@pytest.mark.gpu
@pytest.mark.parametrize("patience", [1000, 0])
def test_one_token_never_reads_an_earlier_steps_mailbox(gpu, patience, monkeypatch):
    monkeypatch.setattr("pallas_kernels.lora_pool.one_token.PATIENCE", patience)
    arrays, _ = lora_case(1, [16, 24], 4096, (4096, 1024, 1024), "float32", "")
    adapters, ranks = arrays["adapters"], jnp.array([[0, 0], [16, 24]], jnp.int32)

    @partial(jax.jit, static_argnums=0)
    def step(gpu, x, slot, weight, adapters):
        fresh = replace(adapters, segments=segment(slot, ranks, adapters.lora_pool.shape[1]))
        return adapted_linear(x, weight, fresh, gpu=gpu)

    rng = np.random.default_rng(0)
    for number in range(200):
        inputs = normal(rng, (1, 4096), "float32"), np.int32([number % 2])
        with jax.default_matmul_precision("highest"):
            got, want = (step(on, *inputs, arrays["weight"], adapters) for on in (gpu, None))
        assert np.linalg.norm(got - want) <= TOLERANCE["float32"] * np.linalg.norm(want)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_kernel_stores_a_non_finite_value_as_a_nan_key(bad, gpu):
    arrays, options = rope_case(1, 4, 2, 64, "bfloat16", "")
    arrays["qkv"] = arrays["qkv"].at[0, -1, 7].set(bad)
    _, cache = jax.jit(partial(rotate_and_cache, gpu=gpu, **options))(**arrays)
    page, offset = divmod(int(arrays["slot_mapping"][0]), 16)
    assert jnp.isnan(cache[page, 1, 0, offset]).all()
    assert jnp.isnan(cache).sum() == 64
    assert jnp.isfinite(cache[:, :, 1]).all()


if INTERPRETED:
    from tests.kernels import interpreter

    @pytest.fixture(autouse=True)
    def interpreted(monkeypatch):
        monkeypatch.setattr("pallas_kernels.triton_launch.launch", interpreter.launch)

    @pytest.mark.parametrize("case", SMALL, ids=name)
    def test_interpreted(case):
        check(case, lambda function: function, Gpu(90, 8))

    @pytest.mark.parametrize("case", SMALL, ids=name)
    def test_slowly_interpreted_unsplit(case):
        """On one multiprocessor, no kernel splits its work."""
        check(case, lambda function: function, Gpu(90, 1))

    @pytest.mark.parametrize("case", SMALL_ONCE, ids=name)
    def test_interpreted_once(case):
        check(case, lambda function: function, Gpu(90, 2))

    @pytest.mark.parametrize("case", SMALL_GEMMA, ids=name)
    def test_slowly_interpreted_gemma(case):
        check(case, lambda function: function, Gpu(90, 32 if case[2] == ONE else 2))

    @pytest.mark.parametrize("case", SMALL_GPT_OSS, ids=name)
    @pytest.mark.parametrize("multiprocessors", [1, 8])
    def test_slowly_interpreted_gpt_oss(case, multiprocessors):
        check(case, lambda function: function, Gpu(90, multiprocessors))

    def test_interpreted_packed_logits():
        check_packed_logits((5, 256, 70), lambda function: function, Gpu(90, 1))

    def test_slowly_interpreted_sinks_keep_attention_invariant():
        shape = (2, 1, 16, "float32")
        check_chunks_and_single_tokens_agree(lambda f: f, Gpu(90, 8), 128, shape, "sinks")

    @pytest.mark.parametrize("case", SMALL_FP8, ids=name)
    def test_interpreted_fp8_cache(case):
        check(case, lambda function: function, Gpu(80, 8))

    @pytest.mark.parametrize("window", [None, 200])
    def test_interpreted_invariant_attention(window):
        check_chunks_and_single_tokens_agree(lambda f: f, Gpu(90, 8), window, (2, 1, 16, "float32"))

    @pytest.mark.parametrize("parts", ["", "sinks"])
    def test_slowly_interpreted_beside_the_mosaic_kernel(parts, monkeypatch):
        from tests.kernels.mosaic_interpreter import interpreted

        monkeypatch.setattr("pallas_kernels.attention.mosaic.MOSAIC_TOKENS", 0)
        for multiprocessors in (1, 7):  # decodes whole, and split
            with interpreted():
                case = (planned_attention, attention_case, MIXED, 128, 4, 1, 64, "float16", parts)
                check(case, lambda function: function, Gpu(90, multiprocessors, mosaic=True))
        with interpreted():
            shape = (4, 1, 64, "float16", f"fp8 {parts}", 200)
            case = (planned_attention, attention_case, LONG, 64, *shape)
            check(case, lambda function: function, Gpu(90, 1, mosaic=True))

    def test_interpreted_non_finite_tokens_on_a_gpu_without_fp8():
        check_non_finite_tokens("float16", "fp8", lambda function: function, Gpu(80, 1))

    def test_interpreted_non_finite_patches():
        run = partial(packed_attention, gpu=Gpu(90, 1))
        check_non_finite_patches(lambda arrays, options: run(**arrays, **options))

    def test_interpreted_one_token_with_its_programs_in_reverse(monkeypatch):
        monkeypatch.setattr("pallas_kernels.lora_pool.one_token.PATIENCE", 3)
        interpreter.reverse_programs(monkeypatch)
        case = (adapted_linear, lora_case, 1, [18], 72, (9, 9), "float32", "norm gated")
        check(case, lambda function: function, Gpu(90, 1))

    @pytest.mark.parametrize(
        ("rows", "vocabulary", "chunk", "at_once"), [(150, 499, 16, 8), (8, 40100, 256, 32)]
    )
    def test_slowly_interpreted_sampler(rows, vocabulary, chunk, at_once, monkeypatch):
        """Rows of many chunks, most of which are skipped, and shortlists of several reads."""
        monkeypatch.setattr("pallas_kernels.sampling.triton.CHUNK", chunk)
        monkeypatch.setattr("pallas_kernels.sampling.triton.SCANNED_AT_ONCE", at_once)
        check((sample, sampling_case, rows, vocabulary), lambda function: function, Gpu(90, 1))

else:

    @pytest.mark.parametrize(
        "tests", ["test_interpreted", pytest.param("test_slowly", marks=pytest.mark.slow)]
    )
    def test_kernels_match_their_references_in_the_interpreter(tests):
        command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", tests]
        environment = os.environ | {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
