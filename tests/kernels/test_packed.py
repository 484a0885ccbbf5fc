"""The precision that a weight keeps when it is packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

from pallas_kernels.packed import pack, unpack

there_and_back = jax.jit(lambda weight: unpack(pack(weight)))


@pytest.mark.parametrize("largest", [2.0**-60, 0.02, 1.99, 3e4, 2.0**80])
def test_every_value_is_rounded_to_the_nearest_that_its_row_can_hold(largest):
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    with np.errstate(invalid="ignore"):
        row = every[abs(every.astype(np.float64)) <= largest]
    rows = np.stack([np.roll(row, len(row) * quarter // 4) for quarter in range(4)])
    got, want = (np.asarray(x).astype(np.float64) for x in (there_and_back(rows), rows))
    top = 2 ** np.floor(np.log2(abs(want).max()))
    large = abs(want) >= top * 2.0**-14
    np.testing.assert_array_equal(got[large], want[large])
    assert abs(got - want).max() <= top * 2.0**-22


def test_a_row_of_zeros_stays_so_and_one_that_is_not_finite_spoils_only_itself():
    rows = np.array([[0, 0, 0], [1, np.inf, 2], [np.nan, 1, 2], [1, -2, 3]], jnp.bfloat16)
    got = np.asarray(there_and_back(rows), np.float32)
    assert np.isnan(got[1:3]).all()
    assert got[[0, 3]].tolist() == [[0, 0, 0], [1, -2, 3]]


@pytest.mark.slow
def test_a_real_models_weights_lose_far_less_than_one_rounding_of_an_output(smol):
    from jaxllm.config.options import EngineOptions
    from jaxllm.hub.fetch import fetch_weights

    errors, same, count = [], 0, 0
    with safe_open(fetch_weights(EngineOptions(model=smol)) / "model.safetensors", "flax") as file:
        for weight in (each for each in map(file.get_tensor, file.keys()) if each.ndim == 2):
            got, want = (np.asarray(x).astype(np.float64) for x in (there_and_back(weight), weight))
            errors.append(np.linalg.norm(got - want) / np.linalg.norm(want))
            same, count = same + (got == want).sum(), count + want.size
    print(f"{same / count:.3%} are unchanged, and the worst matrix is off by {max(errors):.1e}")
    assert max(errors) < 2.0**-9 / 1000
