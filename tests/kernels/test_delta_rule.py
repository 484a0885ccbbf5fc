"""The delta rule's kernels against its XLA reference: on a GPU, or in Triton's interpreter.

The reference is itself compared with transformers, in tests/models.
"""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.delta_rule import Memory, Parameters, gated_delta_rule
from pallas_kernels.delta_rule.operands import Sizes
from pallas_kernels.delta_rule.schedule import NO_ROW, Run, plan
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.target import Gpu
from tests.gpu_targets import TARGETS

pytest.importorskip("triton", reason="Triton is for Linux only")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The relative error of a whole result. A block's products round several times in turn.
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
ROWS, UNUSED = 24, 23

AWKWARD, QWEN = Sizes(1, 2, 12, 40, 4), Sizes(16, 32, 128, 128, 4)
SINGLES = [Run(1, 0, 0), Run(1, NO_ROW, 1), Run(1, 2, 3), Run(1, 4, 4, [(1, 5)])]
# Two read one snapshot. One is shorter than the convolution, and there are more than run at once.
LONGER = [Run(2, 6, 6), Run(146, 2, 7, [(1, 8), (65, 9), (146, 10)]), Run(17, NO_ROW, 11)]
LONGER += [Run(3, 12, 12, [(1, 16), (2, 13)]), Run(5, NO_ROW, 14, [(2, 15)])]
LONGER += [Run(17, row, row) for row in (17, 18, 19)]
DRAFTED = [Run(4, 0, 4, [(1, 1), (2, 2), (3, 3)]), Run(3, 5, 8, [(1, 6), (2, 7)])]
# More single tokens, and more short runs, than have programs of their own.
CROWD = [Run(1, row, row) for row in range(24, 91)] + [Run(2, row, row) for row in range(10)]
SMALL = {
    "one token": (AWKWARD, "float32", [Run(1, 4, 4, [(1, 5)])], 1),
    "only padding": (AWKWARD, "float16", [], 1),
    "decodes": (Sizes(2, 2, 16, 8, 2), "bfloat16", SINGLES, 32),
    "many runs": (Sizes(1, 1, 16, 16, 2), "float32", CROWD, 96),
    "draft tokens": (AWKWARD, "float32", DRAFTED, 8),
    "mixed": (AWKWARD, "float32", SINGLES + LONGER, 240),
    "mixed in 16 bits": (Sizes(2, 4, 32, 16, 3), "bfloat16", SINGLES + LONGER, 228),
}
REAL = {
    f"{name} {sizes.value_heads} heads {dtype}": (sizes, dtype, runs, tokens)
    for name, runs, tokens in [("one", SINGLES[3:], 1), ("mixed", SINGLES + LONGER, 256)]
    for sizes in (QWEN, Sizes(6, 18, 128, 128, 4))
    for dtype in ("bfloat16", "float16")
}


def operands(sizes, dtype, tokens, rows=ROWS):
    rng, (key_heads, heads, key_dim, dim, taps) = np.random.default_rng(0), sizes
    channels = 2 * key_heads * key_dim + heads * dim

    def normal(kind, *shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32), kind)

    # Some heads forget at once, and some keep a token for thousands more.
    log_rates, biases = jnp.linspace(1.0, -4.0, heads), jnp.linspace(1.0, -5.0, heads)
    # The value heads of a key head have copies of the same q and k.
    shared = normal(dtype, rows, key_heads, taps - 1, 2 * key_dim).repeat(heads // key_heads, 1)
    memory = Memory(
        jnp.concatenate([shared, normal(dtype, rows, heads, taps - 1, dim)], axis=3),
        normal("float32", rows, heads, key_dim, dim),
    )
    return {
        "x": normal(dtype, tokens, channels + heads * dim),
        "gates": normal(dtype, tokens, 2 * heads),
        "parameters": Parameters(
            normal("float32", channels, taps), log_rates, biases, normal(dtype, dim)
        ),
        "memory": memory,
    }


def check(sizes, dtype, runs, tokens, run, gpu, edit=lambda arrays: None):
    arrays = operands(sizes, dtype, tokens, rows_for(runs))
    arrays["schedule"] = jnp.asarray(plan(runs, tokens))
    edit(arrays)
    # What a row held before, and what padding holds, must reach nothing.
    arrays["memory"] = with_stale_rows(arrays["memory"], runs)
    arrays["x"] = arrays["x"].at[sum(each.length for each in runs) :].set(np.nan)
    ours = run(partial(gated_delta_rule, gpu=gpu, eps=1e-6))(**arrays)
    expected = jax.jit(partial(gated_delta_rule, gpu=None, eps=1e-6))(**arrays)
    assert_alike(ours, expected, dtype)


def rows_for(runs):
    return max([ROWS, *(each.target + 1 for each in runs)])


def with_stale_rows(memory, runs):
    read = np.isin(np.arange(rows_for(runs)), [UNUSED, *(each.source for each in runs)])
    return Memory(*(each.at[~read].set(np.nan) for each in memory))


def assert_alike(ours, expected, dtype):
    (y, recent, matrices), (want_y, want_recent, want_matrices) = (
        [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(each)]
        for each in (ours, expected)
    )
    np.testing.assert_array_equal(recent, want_recent)
    np.testing.assert_array_equal(np.isnan(matrices), np.isnan(want_matrices))
    pairs = [(y, want_y), *zip(*np.nan_to_num([matrices, want_matrices]), strict=True)]
    for got, want in pairs:
        assert np.linalg.norm(got - want) <= TOLERANCE[dtype] * np.linalg.norm(want)


def repeat_one_token(arrays):
    """Equal keys that write fully and never decay are the worst case of a block's inverse."""
    arrays["x"] = jnp.broadcast_to(arrays["x"][0], arrays["x"].shape)
    arrays["gates"] = jnp.ones_like(arrays["gates"]) * jnp.array([9, 9, -9, -9])


@pytest.fixture
def gpu():
    (device, *_) = jax.devices()
    return Gpu(int(device.compute_capability.replace(".", "")), device.core_count)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | REAL)
def test_kernels_match_the_reference_on_the_gpu(name, gpu):
    check(*(SMALL | REAL)[name], jax.jit, gpu)


def assert_cuts_change_no_bit(recur, by_token, memory):
    """`recur(by_token, memory, schedule)` takes 70 tokens at once, and then in four steps."""

    def in_steps(lengths):
        state, outputs, start = memory, [], 0
        for length in lengths:
            rows = np.arange(start, start + length + 3) % 70  # with padding
            schedule = jnp.asarray(plan([Run(length, 0, 0)], len(rows)))
            with batch_invariant(True):
                y, state = recur([each[rows] for each in by_token], state, schedule)
            outputs.append(y[:length])
            start += length
        return [np.asarray(each, np.float32) for each in (jnp.vstack(outputs), *state)]

    for whole, cut in zip(in_steps([70]), in_steps([1, 2, 66, 1]), strict=True):
        np.testing.assert_array_equal(whole, cut)


def check_invariant(sizes, dtype, run, gpu):
    with batch_invariant(True):
        check(sizes, dtype, SINGLES + LONGER, 240, run, gpu)
    x, gates, parameters, memory = operands(sizes, dtype, 70, rows=2).values()

    def recur(by_token, *state):
        return gated_delta_rule(*by_token, parameters, *state, gpu=gpu, eps=1e-6)

    assert_cuts_change_no_bit(run(recur), [x, gates], memory)


@pytest.mark.gpu
def test_the_invariant_kernel_is_right_however_a_run_is_cut_on_the_gpu(gpu):
    check_invariant(QWEN, "bfloat16", jax.jit, gpu)


@pytest.mark.gpu
def test_the_state_does_not_drift_over_32768_tokens(gpu):
    check(QWEN, "bfloat16", [Run(32768, NO_ROW, 0, [(16000, 1)])], 32768, jax.jit, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
@pytest.mark.parametrize("tokens", [1, 8192])
def test_kernels_fit_each_gpu_at_real_shapes(capability, tokens):
    from tests.kernels.test_resources import array, check_fit, launches_on

    arrays = jax.eval_shape(partial(operands, QWEN, "bfloat16", tokens, rows=2))
    arrays["schedule"] = array("int32", *plan([], tokens).shape)
    check_fit(launches_on(capability, gated_delta_rule, arrays, eps=1e-6))
    if tokens > 1:
        with batch_invariant(True):
            check_fit(launches_on(capability, gated_delta_rule, arrays, eps=1e-6))


def run_interpreted(file):
    """Triton chooses its interpreter when it is imported, so that takes another process."""
    command = [sys.executable, "-m", "pytest", "-q", file, "-k", "interpreted"]
    variables = os.environ | {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


if INTERPRETED:
    from tests.kernels import interpreter

    @pytest.fixture
    def interpreted(monkeypatch):
        monkeypatch.setattr("pallas_kernels.triton_launch.launch", interpreter.launch)
        return lambda function: function, Gpu(90, 132)

    @pytest.mark.parametrize("name", SMALL)
    def test_interpreted_kernels_match_the_reference(name, interpreted):
        check(*SMALL[name], *interpreted)

    def test_the_interpreted_invariant_kernel_is_right_however_a_run_is_cut(interpreted):
        check_invariant(AWKWARD, "float32", *interpreted)

    def test_interpreted_kernels_stay_accurate_when_a_token_repeats(interpreted):
        check(AWKWARD, "float32", [Run(128, NO_ROW, 0)], 128, *interpreted, repeat_one_token)

else:

    @pytest.mark.slow
    def test_kernels_match_the_reference_in_the_interpreter():
        run_interpreted(__file__)
