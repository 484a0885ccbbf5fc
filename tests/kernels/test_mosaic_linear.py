"""The gated product in Mosaic GPU: on a Hopper GPU, in JAX's interpreter, and assembled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.runtime.compile.xla import xla_options
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.linear import linear
from pallas_kernels.target import Gpu
from tests.kernels.cases import linear_case

pytest.importorskip("triton", reason="GPU kernels are for Linux only")

from pallas_kernels.linear import mosaic
from tests.kernels.mosaic_interpreter import assert_assembles, interpreted

H100 = Gpu(90, 132, mosaic=True)
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3}  # of each token's relative error


def check(got, arrays, options):
    with jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda array: np.asarray(array, np.float32), arrays)
        want = np.asarray(jax.jit(partial(linear, gpu=None, **options))(**wide))
    errors = np.linalg.norm(np.asarray(got, np.float32) - want, axis=1)
    assert np.all(errors <= TOLERANCE[got.dtype.name] * np.linalg.norm(want, axis=1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (4096, 4096, 1792, "bfloat16", "norm gated"),
        (1024, 1152, 4096, "bfloat16", "norm gated"),
        (5120, 1152, 6912, "bfloat16", "wide-norm gated gelu"),  # its last band is short
        (4096, 64, 128, "float16", "gated"),  # most blocks have no tile, and the others one step
    ],
    ids=str,
)
def test_the_kernel_matches_the_reference_on_the_gpu(case):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    arrays, options = linear_case(*case)
    assert mosaic.takes(arrays["x"], arrays["weight"], H100)
    run = jax.jit(partial(linear, gpu=H100, **options), compiler_options=xla_options(on_gpu=True))
    check(run(**arrays), arrays, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [(768, 192, 256, "bfloat16", "gated"), (256, 64, 128, "float16", "gated gelu")], ids=str
)
def test_the_kernel_matches_the_reference_in_the_interpreter(case, monkeypatch):
    monkeypatch.setattr(mosaic, "BAND", 2)
    arrays, options = linear_case(*case)
    with interpreted():
        product = partial(mosaic.gated_product, gate=options["gate"], gpu=Gpu(90, 8))
        got = jax.jit(product)(arrays["x"], arrays["weight"])
    check(got, arrays, options)


def abstract(tokens=4096, width=4096, out=14336, dtype="bfloat16"):
    shapes = {"x": (tokens, width), "weight": (2 * out, width)}
    return {name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for name, shape in shapes.items()}


def uses_mosaic(arrays, gpu=H100, gate="silu", **options):
    traced = jax.make_jaxpr(partial(linear, gpu=gpu, gate=gate, **options))(**arrays)
    return "gated_matmul" in str(traced)


def test_cublas_takes_what_the_kernel_is_not_made_for():
    assert uses_mosaic(abstract()) and uses_mosaic(abstract(tokens=1024))
    for changes in [
        {"dtype": "float32"},
        {"tokens": 512},
        {"tokens": 1024, "out": 4480},  # its third wave would be nearly empty
        {"tokens": 4096 + 128},
        {"width": 4096 + 32},
        {"out": 4800},
    ]:
        assert not uses_mosaic(abstract(**changes)), changes
    for options in [
        {"gpu": Gpu(90, 132)},
        {"gate": None},
        {"dtype": jnp.float32},
        {"bias": jnp.zeros(2 * 14336, jnp.bfloat16)},
    ]:
        assert not uses_mosaic(abstract(), **options), options
    with batch_invariant(True):
        assert not uses_mosaic(abstract())


@pytest.mark.parametrize("gate", ["silu", pytest.param("gelu_tanh", marks=pytest.mark.slow)])
def test_the_kernel_assembles_with_no_spill_and_no_serialized_product(gate, capfd):
    assert_assembles(partial(linear, gpu=H100, gate=gate), abstract(), capfd)
