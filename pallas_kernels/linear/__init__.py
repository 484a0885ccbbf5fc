"""A linear layer with what surrounds it: RMSNorm before; a bias, a gate or a residual after."""

from functools import partial

import jax
from jax.typing import DTypeLike

from pallas_kernels.fp8 import Fp8
from pallas_kernels.gate import Activation, count_parts
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.linear import reference
from pallas_kernels.matrix import Composite, Matrix
from pallas_kernels.mixed_input import MIN_WIDENED_TOKENS, GroupQuantized, in_order
from pallas_kernels.norm import rms_norm
from pallas_kernels.packed import Packed, unpack
from pallas_kernels.target import Gpu

__all__ = ["Activation", "linear"]

# Up to here a step is bound by reading weights, and each kernel saved shows. Beyond, cuBLAS wins.
MAX_FUSED_TOKENS = 32


def linear(
    x: jax.Array,
    weight: Matrix | Packed | Composite,
    *,
    gpu: Gpu | None,
    norm: jax.Array | None = None,
    eps: float = 0.0,
    bias: jax.Array | None = None,
    gate: Activation | None = None,
    residual: jax.Array | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns `residual + gate(rms_norm(x) @ weight.T + bias)`. Each part is optional.

    Args:
        x: [tokens, in].
        weight: [out, in]. With a `gate` of two parts, [2 * out, in] with the gate's rows first.
        norm: [in], the weight of the RMSNorm.
        bias: one value for each row of `weight`.
        residual: [tokens, out].
        dtype: of the result [tokens, out]; by default that of `x`.
    """
    dtype = dtype or x.dtype
    if isinstance(weight, Composite):
        y = weight.multiply(x, partial(linear, gpu=gpu, norm=norm, eps=eps, dtype=dtype))
        y = y if bias is None else y + bias
        y = apply_gate(y, gate).astype(dtype) if gate else y
        return y if residual is None else y + residual
    if isinstance(weight, Packed):
        if gpu is None:
            return reference.linear(x, unpack(weight), norm, eps, bias, gate, residual, dtype)
        from pallas_kernels.matmul.operands import Fused
        from pallas_kernels.packed.triton import multiply

        return multiply(x, weight, Fused(norm, eps, None, bias, gate, residual), dtype, gpu)
    if gpu is None:
        return reference.linear(x, weight, norm, eps, bias, gate, residual, dtype)
    if isinstance(weight, GroupQuantized):
        from pallas_kernels.matmul.operands import Fused
        from pallas_kernels.mixed_input import tiled, widened
        from pallas_kernels.mixed_input import vector as one_token

        if len(x) < MIN_WIDENED_TOKENS or batch_invariant.value:
            fused = Fused(norm, eps, None, bias, gate, residual)
            return (one_token if len(x) == 1 else tiled).multiply(x, weight, fused, dtype, gpu)
        x = in_order(x if norm is None else rms_norm(x, norm, eps, gpu=gpu), weight)
        weight, norm = widened.widen_weight(weight, x, gpu), None
    # cuBLAS splits its sums differently for each batch size.
    if isinstance(weight, Fp8) or batch_invariant.value:
        from pallas_kernels.matmul import grouped, operands, vector

        fused = operands.Fused(norm, eps, None, bias, gate, residual)
        return (vector if len(x) == 1 else grouped).multiply(x, weight, fused, dtype, gpu)
    if (
        gpu.mosaic
        and gate
        and count_parts(gate) == 2
        and bias is residual is None
        and dtype == x.dtype
    ):
        from pallas_kernels.linear import mosaic

        if mosaic.takes(x, weight, gpu):
            x = x if norm is None else rms_norm(x, norm, eps, gpu=gpu)
            return mosaic.gated_product(x, weight, gate, gpu)
    if len(x) > MAX_FUSED_TOKENS:
        rest = (norm, eps, bias, gate, residual, dtype)
        if len(weight) == 1:  # for one output, XLA would first copy x to float32
            return reference.linear(x, weight.repeat(8, axis=0), *rest)[:, :1]
        return reference.linear(x, weight, *rest)
    from pallas_kernels.linear import triton

    return triton.linear(x, weight, norm, eps, bias, gate, residual, dtype, gpu)
