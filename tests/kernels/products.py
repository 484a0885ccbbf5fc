"""Cases for quantized and expert products, each with its result from NumPy in float64."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

from pallas_kernels.fp8 import Fp8
from pallas_kernels.linear import linear
from pallas_kernels.mixed_input import GroupQuantized, bits_of, pack_codes, unpack_codes
from pallas_kernels.moe import Routing, expert_linear, route, run_experts
from tests.kernels.cases import (
    activation,
    expert_biases,
    gate_bias,
    gate_options,
    inputs,
    norm_weight,
    normal,
)

EPS = 0.5
FP8_VALUES = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
# Rows under one scale, and inputs.
SCALES = {"channel": (1, None), "block": (128, 128), "ragged": (8, 32), "fine": (4, 4)}


def drawn(rng, pool, shape):
    """Return random weights. For speed, large ones repeat a pool whose length no row has."""
    return np.resize(pool[rng.integers(0, len(pool), min(np.prod(shape), 1_000_003))], shape)


def group_quantized(rng, shape, dtype, parts, element, group):
    """With `zeros` it is asymmetric, and with `ordered` its inputs are shuffled."""
    *rows, width = shape
    grid, codes = (*rows, -(-width // group)), np.arange(1 << bits_of(element), dtype=np.uint8)
    sizes = rng.uniform(0.3, 2, grid) / width**0.5 / (80 if element == "int8" else 4)
    row_scales = rng.uniform(0.5, 2, (*rows, 1)).astype(np.float32) / 4096
    scales = {
        "mxfp4": lambda: sizes.astype(float8_e8m0fnu).view(np.uint8),
        "nvfp4": lambda: (4096 * sizes).astype(float8_e4m3fn).view(np.uint8),
    }.get(element, lambda: sizes.astype(jnp.dtype(dtype)))()
    order = rng.permuted(np.broadcast_to(np.arange(width), (*rows[:-1], width)), axis=-1)
    return GroupQuantized(
        pack_codes(jnp.asarray(drawn(rng, codes, shape)), element),
        *(jnp.asarray(scales), element, width, group),
        zeros=jnp.asarray(drawn(rng, codes, grid)) if "zeros" in parts else None,
        row_scales=jnp.asarray(row_scales) if element == "nvfp4" else None,
        order=jnp.asarray(order, jnp.int32) if "ordered" in parts else None,
    )


def decoded(weight):
    """Return a group-quantized weight in float64, with the small floats of ml_dtypes."""
    codes, groups = np.uint8(unpack_codes(weight)), np.arange(weight.inputs) // weight.group
    kind = {"mxfp4": float8_e8m0fnu, "nvfp4": float8_e4m3fn}.get(weight.element)
    if kind is None:
        middle = {"int4": 8, "int8": 128}[weight.element]
        zeros = middle if weight.zeros is None else weight.zeros[:, groups]
        return (wide(codes) - zeros) * wide(weight.scales)[:, groups]
    values = wide(codes.view(float4_e2m1fn)) * wide(weight.scales.view(kind))[:, groups]
    return values if weight.row_scales is None else values * weight.row_scales


def matrix(rng, shape, dtype, parts):
    if coded := re.search(r"(int[48]|..fp4)/(\d+)", parts):  # the element, and its group
        return group_quantized(rng, shape, dtype, parts, coded[1], int(coded[2]))
    *stack, out, width = shape
    pool = rng.standard_normal(4096).clip(-4.48, 4.48)
    kind = next((name for name in SCALES if name in parts), None)
    if kind is None:
        return jnp.asarray(drawn(rng, (pool * width**-0.5).astype(jnp.dtype(dtype)), shape))
    rows, group = SCALES[kind]
    grid = (*stack, -(-out // rows), -(-width // (group or width)))
    return Fp8(
        jnp.asarray(drawn(rng, (100 * pool).astype(float8_e4m3fn).view(np.uint8), shape)),
        jnp.asarray(rng.uniform(0.3, 2, grid).astype(np.float32) / 100 / width**0.5),
        jnp.float32([0.0137]) if "static" in parts else None,  # some inputs saturate
        rows=rows,
        group=group,
        rounds_inputs="unrounded" not in parts,
        input_cap=4.0 if "capped" in parts else None,
    )


def wide(array):
    return np.asarray(array).astype(np.float64)


def product(x, weight, rounds, expert=()):
    if isinstance(weight, GroupQuantized):
        own = jax.tree.map(lambda each: np.asarray(each)[expert], weight)
        return (x if own.order is None else x[:, own.order]) @ decoded(own).T
    if not isinstance(weight, Fp8):
        return x @ wide(np.asarray(weight)[expert]).T
    out, width = weight.shape[-2:]
    groups = np.arange(width) // (weight.group or width)
    if rounds and weight.rounds_inputs:
        peaks = np.stack([abs(x[:, groups == g]).max(1) for g in range(groups[-1] + 1)], 1)
        scale = np.minimum(peaks, weight.input_cap or np.inf)[:, groups] / 448 + 1e-30
        scale = scale if weight.input_scale is None else wide(weight.input_scale)
        x = wide((x / scale).clip(-448, 448).astype(float8_e4m3fn)) * scale
    scales = np.asarray(weight.scales)[expert][np.arange(out) // weight.rows]
    scales = scales if weight.group is None else scales[:, groups]
    return x @ (FP8_VALUES[np.asarray(weight.values)[expert]] * scales).T


def normed(x, norm):
    x = wide(x)
    return x if norm is None else x / np.sqrt((x * x).mean(1, keepdims=True) + EPS) * wide(norm)


def swiglu(y):
    gate, up = np.split(y, 2, axis=1)
    return gate * up / (1 + np.exp(-gate))


def geglu(y):
    gate, up = np.split(y, 2, axis=1)
    return gate * up * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2


def clamped_swiglu(y):
    gate, up = np.split(y, 2, axis=1)
    gate = gate.clip(None, 7)
    return gate * (up.clip(-7, 7) + 1) / (1 + np.exp(-1.702 * gate))


GATES = {"silu": swiglu, "gelu_tanh": geglu, "clamped": clamped_swiglu}
GATES["relu2"] = lambda y: np.where(y > 0, y * y, 0)


class Dense(NamedTuple):
    tokens: int
    width: int
    out: int
    dtype: str
    parts: str
    products = 1

    def arrays(self):
        rng, (tokens, width, out, dtype, parts) = np.random.default_rng(0), self
        rows = out << ("gated" in parts)
        return {
            "x": inputs(rng, (tokens, width), dtype, parts).at[1::7].set(0),
            "weight": matrix(rng, (rows, width), dtype, parts),
            "norm": norm_weight(rng, width, dtype, parts),
            "bias": gate_bias(rng, rows, dtype, parts),
            "residual": normal(rng, (tokens, out), dtype) if "residual" in parts else None,
        }

    def run(self, gpu, **arrays):
        return linear(**arrays, gpu=gpu, eps=EPS, **gate_options(self.parts))

    def expected(self, rounds, x, weight, norm, bias, residual):
        y = product(normed(x, norm), weight, rounds) + (0 if bias is None else wide(bias))
        if gate_options(self.parts):
            y = GATES[activation(self.parts)](y)
        return y if residual is None else y + wide(residual)


class Sparse(NamedTuple):
    """`half` stops after the first product. `held` has experts 2 to 4, as one device of several."""

    tokens: int
    experts: int
    choices: int
    hidden: int
    width: int
    dtype: str
    parts: str

    @property
    def products(self):
        return 1 if "half" in self.parts else 2

    @property
    def routing(self):
        gate = next((g for g in ("sigmoid", "softmax") if g in self.parts), "chosen_softmax")
        held = 3 if "held" in self.parts else self.experts
        return Routing(self.choices, held, gate, gate == "sigmoid")

    def arrays(self):
        rng, held = np.random.default_rng(0), self.routing.held
        tokens, experts, choices, hidden, width, dtype, parts = self
        logits = (4 * rng.standard_normal((tokens, experts), np.float32)).round() / 4  # with ties
        logits[0, [2, 0][:choices]] = 3
        logits[:, :choices] += 100 * ("rigged" in parts)
        return {
            "x": normal(rng, (tokens, hidden), dtype, 3.0),
            "logits": jnp.asarray(logits),
            "positions": jnp.where(jnp.arange(tokens) < tokens - tokens // 8, 5, -1),
            "first": jnp.int32([2]) if "held" in parts else None,
            "gate_up": matrix(rng, (held, width << ("relu2" not in parts), hidden), dtype, parts),
            "down": matrix(rng, (held, hidden, width), dtype, parts),
            "norm": normal(rng, hidden, dtype),
            "residual": normal(rng, (tokens, hidden), dtype, 0.1) if "residual" in parts else None,
            "biases": expert_biases(rng, held, width, hidden, dtype, parts),
        }

    def run(self, gpu, x, logits, positions, first, gate_up, down, norm, residual, biases):
        routes = route(logits, positions, self.routing, first, gpu=gpu)
        options = {"gpu": gpu, "norm": norm, "eps": EPS, "gate": activation(self.parts)}
        if self.products == 2:
            return run_experts(
                x, gate_up, down, routes, biases=biases, residual=residual, **options
            )
        y = expert_linear(
            x, gate_up, routes, routing_weights=routes.input_weights, bias=biases[0], **options
        )
        return jnp.where(routes.experts.reshape(-1, 1) < 0, 0, y)

    def expected(self, rounds, x, logits, positions, first, gate_up, down, norm, residual, biases):
        x, logits, routing = normed(x, norm), wide(logits), self.routing
        gate_up, down = jax.device_get((gate_up, down))
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.choices]
        best = np.exp(np.take_along_axis(logits, chosen, axis=1))
        rivals = np.exp(logits) if routing.gate == "softmax" else best
        routing_weights = best / (
            1 + best if routing.gate == "sigmoid" else rivals.sum(1, keepdims=True)
        )
        chosen = np.where(np.asarray(positions)[:, None] < 0, -1, chosen - (first is not None) * 2)
        biases = [np.zeros(routing.held) if each is None else wide(each) for each in biases]
        inner = np.zeros((*chosen.shape, self.width))
        y = np.zeros_like(x) if residual is None else wide(residual)
        for expert in range(routing.held):
            if (pairs := np.nonzero(chosen == expert))[0].size:
                scale = routing_weights[pairs][:, None]
                before, after = (scale, 1) if routing.gates_input else (1, scale)
                both = product(before * x[pairs[0]], gate_up, rounds, expert) + biases[0][expert]
                inner[pairs] = GATES[activation(self.parts)](both)
                own = product(inner[pairs], down, rounds, expert) + biases[1][expert]
                y[pairs[0]] += after * own
        return y if self.products == 2 else inner.reshape(-1, self.width)
