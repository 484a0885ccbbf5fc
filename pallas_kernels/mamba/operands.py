"""The weights of Mamba-2's scan. All are float32."""

from typing import NamedTuple

import jax

type StepLimits = tuple[float, float]  # the least step and the greatest, which may be infinite


class Parameters(NamedTuple):
    taps: jax.Array  # [channels of C, B and x, taps]: the convolution, oldest tap first
    biases: jax.Array | None  # [channels]: the convolution's
    log_rates: jax.Array  # [heads]
    step_biases: jax.Array  # [heads]
    skips: jax.Array  # [heads]: how much of x passes by the state
