"""Routing and the experts' products in XLA. It reads only experts in use, so a CPU can serve."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.fp8 import Fp8
from pallas_kernels.gate import Activation, count_parts
from pallas_kernels.invariance import in_blocks
from pallas_kernels.linear.reference import linear
from pallas_kernels.matrix import Matrix
from pallas_kernels.moe.pairs import pair_inputs
from pallas_kernels.moe.routes import Routes, Routing

MAX_RUN = 64


def route(
    logits: jax.Array,
    positions: jax.Array,
    routing: Routing,
    first: jax.Array | None,
    choice_bias: jax.Array | None,
    expert_scales: jax.Array | None,
) -> Routes:
    if routing.logit_scale != 1:
        logits *= routing.logit_scale
    if choice_bias is None and (routing.groups == 1 or routing.gate != "sigmoid"):
        best, experts = jax.lax.top_k(_in_best_groups(logits, routing), routing.choices)
    else:
        scores = in_blocks(jax.nn.sigmoid, logits)
        scores = scores if choice_bias is None else scores + choice_bias
        _, experts = jax.lax.top_k(_in_best_groups(scores, routing), routing.choices)
        best = jnp.take_along_axis(logits, experts, axis=1)

    def weigh(best: jax.Array, logits: jax.Array) -> jax.Array:
        weights = {
            "softmax": jnp.exp(best - jax.nn.logsumexp(logits, axis=1, keepdims=True)),
            "chosen_softmax": jax.nn.softmax(best),
            "sigmoid": jax.nn.sigmoid(best),
        }[routing.gate]
        if routing.renormalize:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return weights if routing.scale == 1 else weights * routing.scale

    routing_weights = in_blocks(weigh, best, logits)
    if expert_scales is not None:
        routing_weights *= expert_scales[experts]
    if first is not None:
        experts -= first
    mine = (positions[:, None] >= 0) & (experts >= 0) & (experts < routing.held)
    return Routes(jnp.where(mine, experts, -1), routing_weights, None, routing.gates_input)


def _in_best_groups(scores: jax.Array, routing: Routing) -> jax.Array:
    """Returns scores [tokens, experts] with minus infinity outside each token's chosen groups."""
    if routing.chosen_groups == routing.groups:
        return scores
    grouped = scores.reshape(len(scores), routing.groups, -1)
    best, _ = jax.lax.top_k(grouped, 2 if routing.gate == "sigmoid" else 1)
    _, chosen = jax.lax.top_k(best.sum(axis=2), routing.chosen_groups)
    is_chosen = (chosen[:, :, None] == jnp.arange(routing.groups)).any(axis=1)
    return jnp.where(is_chosen[:, :, None], grouped, -jnp.inf).reshape(scores.shape)


def _one_of(weight: Matrix, expert: jax.Array) -> Matrix:
    if isinstance(weight, Fp8):
        return replace(weight, values=weight.values[expert], scales=weight.scales[expert])
    return jax.tree.map(lambda each: each[expert], weight)


def expert_linear(
    x: jax.Array,
    weight: Matrix,
    routes: Routes,
    norm: jax.Array | None,
    eps: float,
    routing_weights: jax.Array | None,
    bias: jax.Array | None,
    gate: Activation | None,
) -> jax.Array:
    experts = routes.experts.ravel()
    count, order = len(experts), jnp.argsort(experts)
    x = pair_inputs(x, count, norm, eps, routing_weights, None)

    def add_run(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, out = state
        places = start + jnp.arange(min(len(routes.experts), MAX_RUN))
        pairs, expert = order[places], experts[order[start]]
        mine = (places < count) & (experts[pairs] == expert)
        own_bias = None if bias is None else bias[expert]
        y = linear(x[pairs], _one_of(weight, expert), None, 0.0, own_bias, gate, None, x.dtype)
        return start + mine.sum(), out.at[jnp.where(mine, pairs, count)].set(y, mode="drop")

    # Made like the weight, so that it varies over the mesh as the products do.
    shape = (count, weight.shape[1] // count_parts(gate))
    out = jnp.zeros_like(jax.tree.leaves(weight)[0], x.dtype, shape)
    _, out = jax.lax.while_loop(lambda state: state[0] < count, add_run, ((experts < 0).sum(), out))
    return out
