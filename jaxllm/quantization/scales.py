"""Reads and checks stored scales, and finds those that each device needs."""

from math import prod

import numpy as np

from jaxllm.parallel.sharding import PADDING
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import FLOAT_TYPES, Tensor

DAMAGED = "The checkpoint is damaged: quantize the model again, or use another checkpoint of it."


def read_scale(tensor: Tensor) -> np.ndarray:
    """Return scales as float32. Zero is allowed, as some tools give it to a block of zeros."""
    with np.errstate(over="ignore"):
        values = tensor.read().astype(np.float32)
    if (wrong := values[~np.isfinite(values) | (values < 0)]).size:
        raise not_a_scale(tensor, wrong[0])
    return values


def largest_scale(tensors: list[Tensor]) -> float:
    """Return the largest of some single scales, which must be fit to divide by."""
    for tensor in tensors:
        check_scale_type(tensor)
        if prod(tensor.shape) != 1:
            raise ConfigError(
                f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, and only a "
                "single scale is supported there. Use a checkpoint with one scale for the tensor."
            )
    largest = max(read_scale(tensor).item() for tensor in tensors)
    if largest < np.finfo(np.float32).tiny:
        raise not_a_scale(tensors[0], largest)
    return largest


def not_a_scale(tensor: Tensor, value: object) -> ConfigError:
    return ConfigError(
        f"{tensor.name} in {tensor.file} holds {value}, which cannot be a scale. {DAMAGED}"
    )


def check_scale_type(scale: Tensor) -> None:
    if scale.dtype.name not in FLOAT_TYPES:
        raise ConfigError(
            f"{scale.name} in {scale.file} is stored as {scale.dtype.name}, and only scales in "
            "bfloat16, float16 or float32 are supported. Use another checkpoint of this model."
        )


def stored_blocks(indices: np.ndarray, span: int, block: int) -> np.ndarray:
    """Return the stored block of each element, or PADDING, as [devices, local scales, span]."""
    padded = np.pad(indices, [(0, 0), (0, -indices.shape[1] % span)], constant_values=PADDING)
    return (padded // block).reshape(len(indices), -1, span)


def widest_span(parts: list[np.ndarray], block: int) -> int:
    """Return the largest power of two that cuts every shard into pieces of one stored block each.

    `parts` has the `Layout.indices` of each fused part. A block that is cut repeats its scale.
    """

    def fits(indices: np.ndarray, span: int) -> bool:
        blocks = stored_blocks(indices, span, block)
        alike = (blocks == blocks.max(axis=-1, keepdims=True)) | (blocks == PADDING)
        return bool(alike.all()) and (len(parts) == 1 or indices.shape[1] % span == 0)

    spans = (1 << shift for shift in reversed(range(block.bit_length())))
    return next(span for span in spans if all(fits(indices, span) for indices in parts))
