"""Times one layer of a model's routed experts on a GPU: each product alone, and all together."""

import statistics
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kernel_time import seconds_for_each
from jaxllm.checkpoints.dummy import dummy_weights
from jaxllm.config.options import EngineOptions
from jaxllm.layers.moe import MoE
from jaxllm.models.decoder import Model
from jaxllm.models.resolve import resolve
from jaxllm.runtime.devices.layouts import choose_layout
from pallas_kernels.fp8 import Fp8
from pallas_kernels.matmul import grouped, rounding, vector
from pallas_kernels.matmul.operands import Fused
from pallas_kernels.moe import Routes, route, run_experts

DECODE_TOKENS = (1, 8, 32, 128)
ROWS_AN_EXPERT = 512


def main(folder: str) -> None:
    layout = choose_layout(resolve(EngineOptions(model=folder, load_format="dummy")))
    moe, gpu = layout.model.moe, layout.gpu
    if moe is None or gpu is None:
        sys.exit("This needs a model with experts, and a GPU.")
    mlps = [vars(block)["mlp"] for block in Model(layout).model.layers if block is not None]
    layer = next(mlp for mlp in mlps if isinstance(mlp, MoE))
    leaves = dummy_weights(layer.experts, layout, 0)
    experts = jax.tree.unflatten(jax.tree.structure(layer.experts), leaves)
    weights = experts.gate_up_proj.weight.get_value(), experts.down_proj.weight.get_value()
    biases = experts.biases
    rng, count, choices = np.random.default_rng(0), moe.num_experts, moe.experts_per_token
    norm = jnp.ones(layout.model.hidden_size, layout.dtype)
    options: dict[str, Any] = {"gpu": gpu, "norm": norm, "biases": biases, "gate": moe.activation}

    def routed(logits: jax.Array) -> Routes:
        return route(logits, jnp.zeros(len(logits), jnp.int32), layer.router.routing, None, gpu=gpu)

    def products(gated: bool, operands: Any, cases: list[Routes]) -> jax.Array:
        return jnp.stack([product(gated, operands, routes)[0, 0] for routes in cases])

    def product(gated: bool, operands: Any, routes: Routes) -> jax.Array:
        x, weight = operands
        fused = Fused(bias=biases[0], gate=moe.activation) if gated else Fused(bias=biases[1])
        if routes.groups is None:
            return vector.multiply(
                x, weight, fused, layout.dtype, gpu, routes.experts, summed=not gated
            )
        grouping = routes.groups, routes.experts.size
        return grouped.multiply(x, weight, fused, layout.dtype, gpu, *grouping)

    def whole(operands: Any, cases: list[jax.Array]) -> jax.Array:
        x, gate_up, down = operands
        for logits in cases:
            x = run_experts(x, gate_up, down, routed(logits), residual=x, **options)
        return x

    def inputs(rows: int, weight: Any, rounded: bool) -> Any:
        x = jax.random.normal(jax.random.key(0), (rows, weight.shape[-1]), layout.dtype)
        if rounded and isinstance(weight, Fp8) and rounding.takes_fp8(weight, gpu):
            return rounding.round_for(weight, x, None, 0.0, gpu)
        return x

    print("| Tokens | Part | µs | TB/s | TFLOP/s |\n| --: | --- | --: | --: | --: |")
    for tokens in (*DECODE_TOKENS, ROWS_AN_EXPERT * count // choices):
        logits = rng.standard_normal((64 if tokens == 1 else 4, tokens, count), np.float32)
        if tokens not in DECODE_TOKENS:  # exactly that many rows, in no order
            turns = rng.permutation(tokens)[:, None] * choices + np.arange(choices)
            logits[:, np.arange(tokens)[:, None], turns % count] += 100
        routes = list(map(jax.jit(routed), logits))
        used = statistics.mean(len(np.unique(each.experts)) for each in routes)
        first = inputs(tokens, weights[0], tokens > 1), weights[0]
        second = inputs(tokens * choices, weights[1], tokens > 1), weights[1]
        both = inputs(tokens, weights[0], False), *weights
        for name, function, operands, cases in (
            ("gate and up", partial(products, True), first, routes),
            ("down", partial(products, False), second, routes),
            ("whole layer", whole, both, list(map(jnp.asarray, logits))),
        ):
            seconds = seconds_for_each(function, operands, cases)
            read = used / count * sum(leaf.nbytes for leaf in jax.tree.leaves(operands[1:]))
            flops = (
                2 * tokens * choices * sum(each.shape[1] * each.shape[2] for each in operands[1:])
            )
            rates = f"{read / seconds / 1e12:.2f} | {flops / seconds / 1e12:,.0f}"
            print(f"| {tokens:,} | {name} | {1e6 * seconds:,.1f} | {rates} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
