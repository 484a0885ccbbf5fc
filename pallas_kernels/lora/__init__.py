"""Layers in which each token adds its own LoRA adapter: y += B (A x).

`shrink` gives A x as float32 [tokens, parts, splits, rank], to be summed over the splits and
defined only below each token's rank. `expand` multiplies that by B and adds it to y. In a layer of
experts, each pair of a token and an expert takes the place of a token.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import moe
from pallas_kernels.fp8 import Fp8
from pallas_kernels.gate import Activation, count_parts
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.invariance import sum_in_order
from pallas_kernels.linear import linear
from pallas_kernels.lora import reference
from pallas_kernels.lora.pairs import segment_pairs
from pallas_kernels.lora_pool.adapters import ALIGNMENT, Adapters
from pallas_kernels.lora_pool.segments import Owners
from pallas_kernels.matrix import Composite, Matrix
from pallas_kernels.mixed_input import GroupQuantized
from pallas_kernels.moe.pairs import pair_inputs
from pallas_kernels.norm import rms_norm
from pallas_kernels.packed import Packed
from pallas_kernels.target import Gpu

type Combine = Callable[[jax.Array], jax.Array] | None


def adapted_linear(
    x: jax.Array,
    weight: Matrix | Packed | Composite,
    adapters: Adapters,
    *,
    gpu: Gpu | None,
    combine: Combine = None,
    norm: jax.Array | None = None,
    eps: float = 0.0,
    bias: jax.Array | None = None,
    gate: Activation | None = None,
    residual: jax.Array | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`linear`, with the adapters' term added to the product. `combine` sums A x over devices."""
    assert gate is None or residual is None, "the residual would be added before the gate"
    if gpu is not None and not isinstance(weight, Composite | Fp8 | GroupQuantized | Packed):
        from pallas_kernels.linear import triton as linear_triton

        if len(x) == 1 and adapters.first_input is adapters.first_output is combine is None:
            return linear_triton.linear(
                x, weight, norm, eps, bias, gate, residual, dtype or x.dtype, gpu, adapters
            )
    if norm is not None:
        x = rms_norm(x, norm, eps, gpu=gpu)
    low = _shrink(x, adapters, len(x), gpu)
    y = linear(x, weight, gpu=gpu, bias=bias, residual=residual, dtype=dtype)
    return _expand(y, _combined(low, combine), adapters, gate, gpu)


def adapted_experts(
    x: jax.Array,
    weights: tuple[Matrix | Composite, Matrix | Composite],
    adapters: tuple[Adapters, Adapters],
    owners: Owners,
    routes: moe.Routes,
    *,
    gpu: Gpu | None,
    combine: Combine = None,
    norm: jax.Array | None = None,
    eps: float = 0.0,
    biases: moe.Biases = (None, None),
    gate: Activation = "silu",
    residual: jax.Array | None = None,
) -> jax.Array:
    """`run_experts`, with the adapters' terms added to the gated product and to the one after."""
    segments = segment_pairs(owners, routes.experts, adapters[0].experts, gpu)
    pairs, routing_weights = routes.experts.size, routes.input_weights
    x = pair_inputs(
        x, len(x) if routing_weights is None else pairs, norm, eps, routing_weights, gpu
    )
    for weight, own, bias, own_gate in zip(weights, adapters, biases, (gate, None), strict=True):
        own = replace(own, segments=segments)
        low = _shrink(x, own, pairs, gpu)
        y = moe.expert_linear(x, weight, routes, gpu=gpu, bias=bias)
        x = _expand(y, _combined(low, combine), own, own_gate, gpu)
    return moe.combine(x, routes, residual)


def adapted_embedding(
    y: jax.Array, rows: jax.Array, adapters: Adapters, *, gpu: Gpu | None, combine: Combine = None
) -> jax.Array:
    """Add to y [tokens, out] the term for `rows` [tokens] of A's columns, where one is in range."""
    segments, lora_pool = adapters.segments, adapters.lora_pool
    slots = jnp.zeros_like(segments.slots, shape=rows.shape)
    slots = slots.at[segments.tokens].set(
        segments.slots[:, None], mode="drop", wrap_negative_indices=False
    )
    inside = (rows >= 0) & (rows < adapters.inputs)
    columns = adapters.place[0] * ALIGNMENT + jnp.where(inside, rows, 0)
    low = jnp.where(inside[:, None], lora_pool[slots, :, columns], 0).astype(jnp.float32)
    low = jnp.pad(low, ((0, 0), (0, adapters.padded_rank - lora_pool.shape[1])))
    return _expand(y, _combined(low[:, None, None], combine), adapters, None, gpu)


def _shrink(x: jax.Array, adapters: Adapters, rows: int, gpu: Gpu | None) -> jax.Array:
    """Returns A x. With more `rows` than x has, each of its rows is used that many times over."""
    if gpu is None:
        return reference.shrink(x, adapters, rows)
    from pallas_kernels.lora import triton

    return triton.shrink(x, adapters, rows, gpu)


def _combined(low: jax.Array, combine: Combine) -> jax.Array:
    return low if combine is None else combine(sum_in_order(low, 2)[:, :, None])


def _expand(
    y: jax.Array, low: jax.Array, adapters: Adapters, gate: Activation | None, gpu: Gpu | None
) -> jax.Array:
    if gpu is None:
        return reference.expand(y, low, adapters, gate)
    from pallas_kernels.lora import triton

    if gate and count_parts(gate) == 1:  # the kernel adds in place, and skips tokens with no term
        return apply_gate(triton.expand(y, low, adapters, None, gpu), gate).astype(y.dtype)
    return triton.expand(y, low, adapters, gate, gpu)
