"""RMSNorm, where no other kernel applies it."""

import jax

from pallas_kernels.invariance import batch_invariant, in_blocks
from pallas_kernels.norm import reference
from pallas_kernels.target import Gpu


def rms_norm(
    x: jax.Array,
    weight: jax.Array,
    eps: float,
    *,
    gpu: Gpu | None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Normalises x [tokens, ..., width] along its width in float32, and scales it by `weight`.

    The result is added to `residual`.
    """
    # XLA fuses its own with the neighbours, but sums in an order that depends on `tokens`, and for
    # one token takes two kernels.
    if gpu is None or not (batch_invariant.value or len(x) == 1):
        y = in_blocks(lambda rows: reference.rms_norm(rows, weight, eps), x)
        return y if residual is None else residual + y
    from pallas_kernels.norm import triton

    return triton.rms_norm(x, weight, eps, residual, gpu)
