"""Mamba-2's kernels against their XLA reference: on a GPU, or in Triton's interpreter.

The reference is itself compared with transformers, in tests/models.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.delta_rule.operands import Sizes
from pallas_kernels.delta_rule.schedule import NO_ROW, Run, plan
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.mamba import Parameters, selective_scan
from tests.gpu_targets import TARGETS
from tests.kernels import test_delta_rule as delta_rule
from tests.kernels.test_delta_rule import LONGER, SINGLES, SMALL, gpu  # noqa: F401 (a fixture)

# ruff: noqa: F811

FREE = (0.0, math.inf)
# Nemotron 3 Nano's, and a third of Granite 4's, whose rows are then not aligned.
NEMOTRON, GRANITE = Sizes(8, 64, 128, 64, 4), Sizes(1, 43, 128, 64, 4)
REAL = {
    f"{tokens} tokens {sizes.value_heads} heads {dtype}": (sizes, dtype, runs, tokens)
    for runs, tokens in [(SINGLES[3:], 1), (SINGLES + LONGER, 256)]
    for sizes in (NEMOTRON, GRANITE)
    for dtype in ("bfloat16", "float16")
}


def operands(sizes, dtype, tokens, rows=delta_rule.ROWS, *, biased=True):
    shared = delta_rule.operands(sizes, dtype, tokens, rows)
    taps, log_rates, step_biases, _ = shared["parameters"]
    biases, skips = jnp.sin(jnp.arange(len(taps))), jnp.linspace(-1.0, 2.0, sizes.value_heads)
    return {
        "inputs": jnp.hstack([shared["x"], shared["gates"][:, : sizes.value_heads]]),
        "parameters": Parameters(taps, biases if biased else None, log_rates, step_biases, skips),
        "memory": shared["memory"],
    }


def check(sizes, dtype, runs, tokens, run, gpu, limits=FREE, **options):
    arrays = operands(sizes, dtype, tokens, delta_rule.rows_for(runs), **options)
    arrays["memory"] = delta_rule.with_stale_rows(arrays["memory"], runs)
    arrays["inputs"] = arrays["inputs"].at[sum(each.length for each in runs) :].set(np.nan)
    scan = partial(selective_scan, schedule=jnp.asarray(plan(runs, tokens)), limits=limits)
    ours, expected = run(partial(scan, gpu=gpu)), jax.jit(partial(scan, gpu=None))
    delta_rule.assert_alike(ours(**arrays), expected(**arrays), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | REAL)
def test_kernels_match_the_reference_on_the_gpu(name, gpu):
    check(*(SMALL | REAL)[name], jax.jit, gpu)


def check_invariant(sizes, dtype, run, gpu):
    with batch_invariant(True):
        check(sizes, dtype, *SMALL["mixed"][2:], run, gpu)
    arrays = operands(sizes, dtype, 70, rows=2)

    def recur(by_token, *state):
        return selective_scan(*by_token, arrays["parameters"], *state, gpu=gpu, limits=FREE)

    delta_rule.assert_cuts_change_no_bit(run(recur), [arrays["inputs"]], arrays["memory"])


@pytest.mark.gpu
def test_the_invariant_kernel_is_right_however_a_run_is_cut_on_the_gpu(gpu):
    check_invariant(NEMOTRON, "bfloat16", jax.jit, gpu)


@pytest.mark.gpu
def test_the_state_does_not_drift_over_32768_tokens(gpu):
    check(NEMOTRON, "bfloat16", [Run(32768, NO_ROW, 0, [(16000, 1)])], 32768, jax.jit, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
@pytest.mark.parametrize(("sizes", "tokens"), [(NEMOTRON, 1), (NEMOTRON, 8192), (GRANITE, 8192)])
def test_kernels_fit_each_gpu_at_real_shapes(capability, sizes, tokens):
    from tests.kernels.test_resources import array, check_fit, launches_on

    arrays = jax.eval_shape(partial(operands, sizes, "bfloat16", tokens, rows=2))
    arrays["schedule"] = array("int32", *plan([], tokens).shape)
    check_fit(launches_on(capability, selective_scan, arrays, limits=FREE))


if delta_rule.INTERPRETED:
    from tests.kernels.test_delta_rule import interpreted  # noqa: F401 (a fixture)

    @pytest.mark.parametrize("name", SMALL)
    def test_interpreted_kernels_match_the_reference(name, interpreted):
        check(*SMALL[name], *interpreted)

    def test_the_interpreted_invariant_kernel_is_right_however_a_run_is_cut(interpreted):
        check_invariant(*SMALL["mixed"][:2], *interpreted)

    def test_interpreted_kernels_limit_their_steps_and_need_no_biases(interpreted):
        check(*SMALL["mixed"], *interpreted, limits=(0.01, 0.9), biased=False)

else:

    @pytest.mark.slow
    def test_kernels_match_the_reference_in_the_interpreter():
        delta_rule.run_interpreted(__file__)
