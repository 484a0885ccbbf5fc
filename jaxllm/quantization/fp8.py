"""Gives a model's linear weights their FP8 form, of which the layers themselves know nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.config.names import TOWER
from jaxllm.config.quantization import Fp8Scheme
from jaxllm.parallel.sharding import PADDING, Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from pallas_kernels.fp8 import Fp8

# Rounding the embedding, the head, a router or a tower costs much accuracy and saves little.
_NEVER_FP8 = {Axis.VOCAB, Axis.ROUTES}


def quantize(model: Any, layout: Layout) -> None:
    """Alters an abstract model. A fused weight is FP8 only if all its parts are, in one way."""
    if (quantization := layout.model.quantization) is None:
        return
    forms: dict[object, Fp8] = {}
    for weight, names in named_weights(model):
        axes = weight.sources[0].axes
        if len(axes) < 2 or _NEVER_FP8.intersection(axes) or names[0].startswith(TOWER):
            continue
        scheme, *others = {quantization.scheme(name.removesuffix(".weight")) for name in names}
        if scheme and not others:
            if (kind := (weight.sources, scheme)) not in forms:
                forms[kind] = _abstract(weight, scheme, layout)
            weight.set_value(forms[kind])


def stored_blocks(indices: np.ndarray, span: int, block: int) -> np.ndarray:
    """[devices, scales, span]: the stored block of each element under each scale, or PADDING."""
    padded = np.pad(indices, [(0, 0), (0, -indices.shape[1] % span)], constant_values=PADDING)
    return (padded // block).reshape(len(indices), -1, span)


def _abstract(weight: Weight, scheme: Fp8Scheme, layout: Layout) -> Fp8:
    dense, axes = weight.get_value(), weight.sources[0].axes
    *experts, outputs, inputs = shape = dense.sharding.shard_shape(dense.shape)
    rows, group = 1, None
    if scheme.block:
        parts = [layout.indices(source.axes[-2]) for source in weight.sources]
        rows = _widest_span(parts, scheme.block[0])
        group = _widest_span([layout.indices(axes[-1])], scheme.block[1])
    split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), None)
    grid = (*experts, -(-outputs // rows), -(-inputs // (group or inputs)))
    leaves: list[Any] = [
        layout.array(shape, jnp.uint8, split),
        layout.array(grid, jnp.float32, split),
        layout.array((1,), jnp.float32) if scheme.activations == "static" else None,
    ]
    values, scales, input_scale = leaves
    rounds_inputs = scheme.activations is not None
    return Fp8(values, scales, input_scale, rows, group, rounds_inputs, scheme.input_cap)


def _widest_span(parts: list[np.ndarray], block: int) -> int:
    """The largest power of two that cuts every device's share into pieces of one stored block."""

    def fits(indices: np.ndarray, span: int) -> bool:
        blocks = stored_blocks(indices, span, block)
        alike = (blocks == blocks.max(axis=-1, keepdims=True)) | (blocks == PADDING)
        return bool(alike.all()) and (len(parts) == 1 or indices.shape[1] % span == 0)

    spans = (1 << shift for shift in reversed(range(block.bit_length())))
    return next(span for span in spans if all(fits(indices, span) for indices in parts))
