"""A dropless mixture of experts, with weights in the activations' type or in FP8."""

from functools import partial

import jax

from pallas_kernels.gate import Activation
from pallas_kernels.gate.reference import apply_gate
from pallas_kernels.matrix import Composite, Matrix
from pallas_kernels.moe import reference
from pallas_kernels.moe.pairs import combine
from pallas_kernels.moe.routes import Routes, Routing
from pallas_kernels.target import Gpu

__all__ = ["Biases", "Routes", "Routing", "combine", "expert_linear", "route", "run_experts"]

# Of the gated product [experts, 2 * width], and of the one after it [experts, hidden].
type Biases = tuple[jax.Array | None, jax.Array | None]


def route(
    logits: jax.Array,
    positions: jax.Array,
    routing: Routing,
    first: jax.Array | None,
    *,
    gpu: Gpu | None,
    choice_bias: jax.Array | None = None,
    expert_scales: jax.Array | None = None,
) -> Routes:
    """Returns each token's best experts and their weights. Of equal experts, the first wins.

    Args:
        logits: float32 [tokens, all experts].
        positions: int32 [tokens], negative for padding.
        first: int32 [1], the first expert that this device holds, unless it holds them all.
        choice_bias: float32 [all experts]. It is added to a sigmoid's scores for the choice alone.
        expert_scales: float32 [all experts], which multiply their weights.
    """
    assert routing.gate == "sigmoid" or choice_bias is None
    if gpu is None:
        return reference.route(logits, positions, routing, first, choice_bias, expert_scales)
    from pallas_kernels.moe import triton

    return triton.route(logits, positions, routing, first, choice_bias, expert_scales, gpu)


def expert_linear(
    x: jax.Array,
    weight: Matrix | Composite,
    routes: Routes,
    *,
    gpu: Gpu | None,
    norm: jax.Array | None = None,
    eps: float = 0.0,
    routing_weights: jax.Array | None = None,
    bias: jax.Array | None = None,
    gate: Activation | None = None,
) -> jax.Array:
    """`linear` of each pair by its own expert: [pairs, out], undefined where it has none here.

    Args:
        x: [tokens, in] or [pairs, in].
        weight: [experts, out, in].
        routing_weights: float32 [tokens, choices], on each pair's input after the norm.
        bias: [experts, out].
    """
    if isinstance(weight, Composite):
        plain = partial(expert_linear, routes=routes, gpu=gpu, norm=norm, eps=eps)
        y = weight.multiply(x, partial(plain, routing_weights=routing_weights))
        y = y if bias is None else y + bias[routes.experts.ravel()]
        return apply_gate(y, gate).astype(y.dtype) if gate else y
    if gpu is None:
        return reference.expert_linear(x, weight, routes, norm, eps, routing_weights, bias, gate)
    from pallas_kernels.matmul.operands import Fused
    from pallas_kernels.moe import triton

    fused = Fused(norm, eps, routing_weights, bias, gate)
    return triton.expert_linear(x, weight, routes, fused, gpu)


def run_experts(
    x: jax.Array,
    gate_up: Matrix | Composite,
    down: Matrix | Composite,
    routes: Routes,
    *,
    gpu: Gpu | None,
    norm: jax.Array | None = None,
    eps: float = 0.0,
    biases: Biases = (None, None),
    gate: Activation = "silu",
    residual: jax.Array | None = None,
) -> jax.Array:
    """Runs both products of the experts and `combine`, for x [tokens, hidden]."""
    if gpu is None or isinstance(gate_up, Composite) or isinstance(down, Composite):
        first = partial(expert_linear, norm=norm, eps=eps, routing_weights=routes.input_weights)
        inner = first(x, gate_up, routes, gpu=gpu, bias=biases[0], gate=gate)
        y = expert_linear(inner, down, routes, gpu=gpu, bias=biases[1])
        return combine(y, routes, residual)
    from pallas_kernels.matmul.operands import Fused
    from pallas_kernels.moe import triton

    fused = Fused(norm, eps, routes.input_weights, biases[0], gate)
    return triton.run_experts(x, gate_up, down, routes, fused, biases[1], residual, gpu)
