"""Mosaic GPU attention: on a Hopper GPU, in JAX's interpreter, and assembled for an H100."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.runtime.compile.xla import xla_options
from pallas_kernels.attention import RaggedBatch, paged_attention
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu
from tests.kernels.cases import NO_RUNS, attention_case, planned_attention, with_schedule

pytest.importorskip("triton", reason="GPU kernels are for Linux only")

from pallas_kernels.attention import mosaic
from tests.kernels.mosaic_interpreter import assert_assembles, interpreted

H100 = Gpu(90, 132, mosaic=True)
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3}  # of each token's relative error

MIXED = [(130, 1), (64, 1), (0, 70), (200, 33), (17, 1), (0, 2)]
MANY = [(37 * i % 500, 1) for i in range(90)] + [(1000, 300), (0, 513), (5, 2), (2000, 3)]
SMALL = [
    (MIXED, 160, 4, 1, 64, "bfloat16"),
    ([(9, 1)] * 17 + [(500, 31)], 48, 8, 1, 64, "float16"),
    ([(400, 128)], 128, 3, 1, 64, "float16", "", None, 256),
    ([(500, 64)], 64, 8, 2, 128, "float16", "", 300, 32),
    ([(270, 64), (3, 9)], 96, 4, 1, 64, "float16", "chunked", 288),
    ([(9, 1), (50, 100), (0, 9)], 128, 2, 1, 256, "float16", "images", 40),
    ([(260, 100)], 128, 4, 1, 64, "float16", "images"),
    ([(9, 1), (200, 40), (0, 9)], 64, 16, 2, 64, "float16", "sinks", 128),
    ([(100, 60)], 64, 6, 1, 64, "float16", "sinks"),
]
REAL = [
    (MANY, 1024, 32, 8, 128, "bfloat16"),
    (MANY, 1024, 32, 8, 64, "bfloat16"),
    (MANY, 1024, 8, 1, 128, "bfloat16", "", None, 128),
    (MANY, 1024, 40, 8, 128, "bfloat16", "chunked", 384),
    (MANY, 1024, 8, 4, 256, "bfloat16", "images", 1024),
    (MANY, 1024, 32, 8, 128, "float16", "fp8"),
    (MANY, 1024, 8, 4, 256, "bfloat16", "fp8", 300),
    ([(0, 2048)], 2048, 32, 4, 128, "float16"),
    (MANY, 1024, 64, 8, 64, "bfloat16", "sinks"),
    (MANY, 1024, 64, 8, 64, "bfloat16", "sinks fp8", 128),
]


def name(case):
    return "-".join(map(str, case[1:]))


def check(got, arrays, options, first=0):
    """Compare each token, so that one wrong row cannot hide among many. Padding must be zero."""
    with jax.default_device(jax.devices("cpu")[0]):
        attend = partial(planned_attention, gpu=None, dtype=jnp.float32, **options)
        want = np.asarray(jax.jit(attend)(**jax.device_get(arrays)))[first:]
    errors = np.linalg.norm(np.asarray(got, np.float32)[first:] - want, axis=(1, 2))
    assert np.all(errors <= TOLERANCE[got.dtype.name] * np.linalg.norm(want, axis=(1, 2)))


def scheduled(arrays, multiprocessors, *, runs, window, chunked, scale):
    """Return the batch, with a schedule that leaves chunks to the kernel however few they are."""
    gpu = Gpu(90, multiprocessors, mosaic=True)
    inputs = (arrays[name] for name in ("batch", "queries", "cache"))
    return with_schedule(*inputs, gpu, runs, window, chunked, mosaic=True)


def alone(queries, cache, batch, *, runs, sinks=None, **options):
    batch = scheduled({"queries": queries, "cache": cache, "batch": batch}, 1, runs=runs, **options)
    return mosaic.prefill_attention(queries, cache, batch, sinks=sinks, **options)


def in_interpreter(arrays, options):
    with interpreted():
        return jax.jit(partial(alone, **options))(**arrays)


def on_hopper(arrays, options, multiprocessors=1):
    """With many multiprocessors, long contexts are split, and merged into the kernel's result."""
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    arrays = arrays | {"batch": scheduled(arrays, multiprocessors, **options)}
    options = {name: value for name, value in options.items() if name != "runs"}
    attend = partial(paged_attention, gpu=H100, **options)
    return jax.jit(attend, compiler_options=xla_options(on_gpu=True))(**arrays)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "multiprocessors"),
    [pytest.param(case, 1, id=name(case)) for case in SMALL + REAL]
    + [
        pytest.param(case, 132, id=f"split-{name(case)}")
        for case in [*SMALL[:2], REAL[0], REAL[-2]]
    ],
)
def test_the_kernel_matches_the_reference_on_the_gpu(case, multiprocessors):
    arrays, options = attention_case(*case)
    check(on_hopper(arrays, options, multiprocessors), arrays, options)


@pytest.mark.slow
@pytest.mark.parametrize("case", SMALL, ids=name)
def test_the_kernel_matches_the_reference_in_the_interpreter(case):
    arrays, options = attention_case(*case)
    skipped = int(scheduled(arrays, 1, **options).schedule.words[0])
    assert skipped < options["runs"].counts.sum()
    check(in_interpreter(arrays, options), arrays, options, skipped)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(in_interpreter, marks=pytest.mark.slow),
        pytest.param(on_hopper, marks=pytest.mark.gpu),
    ],
)
def test_a_nan_reaches_only_the_queries_that_see_it(run):
    arrays, options = attention_case([(0, 10), (20, 10), (0, 30)], 64, 4, 1, 64, "bfloat16")
    batch = arrays["batch"]
    page = batch.page_table[batch.slots[10], 25 // 16]
    arrays["cache"] = arrays["cache"].at[page, 0, 0, 25 % 16].set(np.nan)
    arrays["queries"] = arrays["queries"].at[np.array([3, 60])].set(np.nan)  # one is padding
    is_nan = np.isnan(np.asarray(run(arrays, options), np.float32))
    assert np.flatnonzero(is_nan.any(axis=(1, 2))).tolist() == [3, *range(15, 20)]


def abstract(tokens=4096, heads=32, kv_heads=8, dim=128, page=16, dtype="bfloat16"):
    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))

    each = array("int32", tokens)
    return {
        "queries": array(dtype, tokens, heads, dim),
        "cache": array(dtype, 4096, kv_heads, 2, page, dim),
        "batch": RaggedBatch(each, each, array("int32", 256, 2048), None, each),
    }


def uses_mosaic(arrays, gpu=H100):
    return "paged_prefill" in str(
        jax.make_jaxpr(partial(planned_attention, gpu=gpu, scale=1))(**arrays)
    )


def test_triton_takes_what_the_kernel_is_not_made_for():
    assert uses_mosaic(abstract())
    assert not uses_mosaic(abstract(), Gpu(90, 132))
    for changes in [
        {"dtype": "float32"},
        {"dim": 96},
        {"page": 8},
        {"tokens": 2048},
        {"heads": 1, "kv_heads": 1},
    ]:
        assert not uses_mosaic(abstract(**changes)), changes
    assert not uses_mosaic(abstract(tokens=4096 + 16))
    fp8 = abstract(dtype="float16") | {"cache_scales": jnp.ones(2)}
    assert uses_mosaic(fp8 | {"cache": fp8["cache"].update(dtype=jnp.uint8)})
    with batch_invariant(True):
        assert not uses_mosaic(abstract())


@pytest.mark.parametrize(
    "shape",
    [
        (32, 8, 128, 16),
        *(
            pytest.param(shape, marks=pytest.mark.slow)
            for shape in [(32, 8, 64, 16), (40, 8, 128, 256), (32, 4, 128, 16), (8, 4, 256, 16)]
        ),
    ],
    ids=str,
)
def test_the_kernel_assembles_with_no_spill_and_no_serialized_product(shape, capfd):
    attend = partial(alone, runs=NO_RUNS, scale=0.1, window=1024, chunked=False)
    assert_assembles(attend, abstract(2048, *shape), capfd)


@pytest.mark.slow
def test_the_kernel_assembles_with_sinks(capfd):
    attend = partial(alone, runs=NO_RUNS, scale=0.1, window=128, chunked=False)
    sinks = jax.ShapeDtypeStruct((64,), jnp.float32)
    assert_assembles(attend, abstract(2048, 64, 8, 64) | {"sinks": sinks}, capfd)
