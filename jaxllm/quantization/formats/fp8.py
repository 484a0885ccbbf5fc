"""FP8 (e4m3) weights, with a scale for each tensor, row or block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxllm.config.quantization import Fp8Scheme
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight
from jaxllm.quantization.formats.dense import DENSE
from jaxllm.quantization.interface import (
    DUMMY_STD,
    ModuleTensors,
    Part,
    QuantizedMatrix,
    Shards,
    Transfer,
    WeightFormat,
    experts_by_device,
    input_scale,
)
from jaxllm.quantization.rounded import export_rounded
from jaxllm.quantization.scales import (
    DAMAGED,
    check_scale_type,
    read_scale,
    stored_blocks,
    widest_span,
)
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Computed, Tensor, View, once, scalar, split_rows
from pallas_kernels.fp8 import FP8_MAX, MIN_SCALE, Fp8, narrow, quantize_rows, widen

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
# A real row's largest value, which becomes FP8_MAX, is about four deviations.
_DUMMY_VALUE_STD = FP8_MAX / 4

_quantize_rows = jax.jit(quantize_rows)


@dataclass(frozen=True)
class Fp8Format(WeightFormat):
    """Stores `weight`, `weight_scale` and, for static activations, `input_scale`."""

    scheme: Fp8Scheme

    aliases: ClassVar[Mapping[str, str | None]] = {
        "weight_scale_inv": "weight_scale",  # it multiplies too
        "activation_scale": "input_scale",
        "input_scale_ub": None,  # config.json has it too
    }
    stored_as = "FP8"
    dummy_input_scale = 16 / FP8_MAX

    @staticmethod
    def recognizes(tensors: Mapping[str, Tensor]) -> Tensor | None:
        weight = tensors.get("weight")
        return weight if weight and weight.dtype == FP8 and len(weight.shape) == 2 else None

    def open(self, tensors: ModuleTensors) -> Tensor:
        weight, scale = tensors.take("weight"), tensors.take("weight_scale")
        static = tensors.take("input_scale") if self.scheme.activations == "static" else None
        return Fp8Matrix(weight, static, scale=scale, block=self.scheme.block)

    def settled(self, matrices: Sequence[Tensor]) -> Fp8Scheme:
        return self.scheme

    def split(self, kind: str, tensor: Tensor, outputs: Sequence[int]) -> list[Tensor]:
        if prod(tensor.shape) == len(outputs) and not self.scheme.block:  # a scale for each part
            return split_rows(tensor, [1] * len(outputs))
        if kind != "weight_scale" or not self.scheme.block or prod(tensor.shape) == 1:
            return DENSE.split(kind, tensor, outputs)
        rows = self.scheme.block[0]
        if any(size % rows for size in outputs[:-1]):
            raise ConfigError(
                f"{tensor.name} in {tensor.file} has a block that spans two projections, which is "
                "not supported. Use a checkpoint with a tensor for each projection, or with a "
                "scale for each row."
            )
        return split_rows(tensor, [-(-size // rows) for size in outputs])

    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        each = cast(Sequence[Fp8Matrix], matrices)
        tensors: dict[str, list[Tensor]] = {
            "weight": [_Checked(one.stored, FP8) for one in each],
            "weight_scale": [Computed(one.grid, one.scales) for one in each],
        }
        if (scale := input_scale(each)) is not None:
            tensors["input_scale"] = [scalar(scale)] * len(each)
        return tensors

    def encode(self, matrix: Tensor, calibration: Sequence[np.ndarray]) -> Tensor:
        """Quantizes on the host when it is read, as a stored block may lie on several devices."""
        if isinstance(matrix, Fp8Matrix):
            return matrix
        spans = self.scheme.block or (1, matrix.shape[1])
        both = partial(_quantize_blocks, matrix, spans)
        values = Computed(matrix.shape, lambda: once(both)[0], FP8, matrix.name)
        scales = Computed(_grid(matrix.shape, spans), lambda: once(both)[1], name=matrix.name)
        kept = scalar(calibration[0].item()) if calibration else None
        return Fp8Matrix(values, kept, scale=scales, block=self.scheme.block)

    def abstract(self, weight: Weight, layout: Layout) -> Fp8:
        dense, axes, scheme = weight.get_value(), weight.sources[0].axes, self.scheme
        *experts, outputs, inputs = shape = dense.sharding.shard_shape(dense.shape)
        rows, group = 1, None
        if scheme.block:
            parts = [layout.indices(source.axes[-2]) for source in weight.sources]
            rows = widest_span(parts, scheme.block[0])
            group = widest_span([layout.indices(axes[-1])], scheme.block[1])
        split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), None)
        grid = (*experts, *_grid((outputs, inputs), (rows, group or inputs)))
        leaves: list[Any] = [
            layout.array(shape, jnp.uint8, split),
            layout.array(grid, jnp.float32, split),
            layout.array((1,), jnp.float32) if scheme.activations == "static" else None,
        ]
        values, scales, static_scale = leaves
        rounds_inputs = scheme.activations is not None
        return Fp8(values, scales, static_scale, rows, group, rounds_inputs, scheme.input_cap)

    def outputs_per_row(self, like: Fp8) -> tuple[int, ...]:
        return 1, like.rows

    def transfer(self, like: Any, layout: Layout) -> Transfer:
        return Transfer(like.values, (like.values,))

    def values(self, matrix: Tensor) -> Tensor:
        return _Checked(cast(Fp8Matrix, matrix).stored, np.dtype(np.uint8))

    def small_leaves(self, parts: Sequence[Part], like: Fp8, layout: Layout) -> list[Shards]:
        scales = _scale_shards(parts, like, layout)
        if like.input_scale is None:
            return [scales]
        largest = input_scale([matrix for part in parts for matrix in part.matrices])
        return [scales, lambda _: np.array([largest], np.float32)]

    def dummy(self, normal: jax.Array, like: Fp8) -> list[jax.Array]:
        scales = jnp.full(like.scales.shape, DUMMY_STD / _DUMMY_VALUE_STD, jnp.float32)
        static = [] if like.input_scale is None else [jnp.float32([self.dummy_input_scale])]
        return [narrow(_DUMMY_VALUE_STD * normal), scales, *static]

    def decoded_dummy(self, normal: jax.Array) -> jax.Array:
        return widen(narrow(_DUMMY_VALUE_STD * normal)) * (DUMMY_STD / _DUMMY_VALUE_STD)


class Fp8OnLoad(Fp8Format):
    """`--quantization fp8`: stored dense, and quantized on the devices row by row."""

    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        return export_rounded(matrices, _quantize_rows, FP8)

    def encode(self, matrix: Tensor, calibration: Sequence[np.ndarray]) -> Tensor:
        return matrix

    def transfer(self, like: Any, layout: Layout) -> Transfer:
        sent = like.values.update(dtype=layout.dtype)
        return Transfer(sent, (like.values, like.scales), quantize_rows)

    def values(self, matrix: Tensor) -> Tensor:
        return matrix

    def small_leaves(self, parts: Sequence[Part], like: Fp8, layout: Layout) -> list[Shards]:
        return []


@dataclass(frozen=True, kw_only=True)
class Fp8Matrix(QuantizedMatrix):
    """The FP8 values in `stored`, times their scales."""

    scale: Tensor
    block: tuple[int, int] | None  # as in Fp8Scheme

    def __post_init__(self) -> None:
        check_scale_type(self.scale)
        rows, columns = self.grid
        shapes = [(rows, columns), (rows, 1, columns, 1), *[(rows,)] * (columns == 1)]
        if prod(self.scale.shape) != 1 and self.scale.shape not in shapes:
            blocks = "blocks of {} by {}".format(*self.block) if self.block else "a row"
            raise ConfigError(
                f"{self.scale.name} in {self.scale.file} has the shape {list(self.scale.shape)}, "
                f"but scales for {blocks} of a weight {list(self.shape)} have {list(self.grid)}. "
                "Check that config.json's quantization_config belongs to these weights."
            )

    @property
    def spans(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs under one scale."""
        return self.block or (1, self.shape[1])

    @property
    def grid(self) -> tuple[int, ...]:
        return _grid(self.shape, self.spans)

    def scales(self) -> np.ndarray:
        """Return the scales as float32, in the shape of `grid`."""
        values = read_scale(self.scale)
        return values.reshape(self.grid) if values.size > 1 else np.full(self.grid, values.flat[0])

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        ranges = zip(self._ranges(index), self.spans, strict=True)
        blocks = np.ix_(*(np.array(wanted) // span for wanted, span in ranges))
        values = _Checked(self.stored, FP8).read(index).astype(np.float32)
        return np.multiply(values, self.scales()[blocks], out=values)


@dataclass(frozen=True)
class _Checked(View):
    """Stored FP8 values, as FP8 or as bytes. Reading a NaN raises ConfigError."""

    viewed_as: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return self.viewed_as

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        values = self.stored.read(index).view(np.uint8)
        if values.max() == 0xFF or values.view(np.int8).max() == 0x7F:  # the two NaNs
            raise ConfigError(f"{self.name} in {self.file} holds NaN. {DAMAGED}")
        return values.view(self.dtype)


def _grid(shape: tuple[int, ...], spans: tuple[int, int]) -> tuple[int, ...]:
    return tuple(-(-size // span) for size, span in zip(shape, spans, strict=True))


def _scale_shards(parts: Sequence[Part], like: Fp8, layout: Layout) -> Shards:
    """Return each device's scales. Padding takes the first stored one: any finite one will do."""
    grids = [np.stack([matrix.scales() for matrix in each]) for _, each in parts]
    experts = experts_by_device(parts[0].axes, layout).clip(0)

    def blocks(axis: Axis, span: int | None, block: int) -> np.ndarray:
        indices = layout.indices(axis)
        return stored_blocks(indices, span or indices.shape[1], block).max(axis=-1).clip(0)

    def shard(rank: int) -> np.ndarray:
        chosen = []
        for (axes, each), grid in zip(parts, grids, strict=True):
            rows, columns = map(blocks, axes[-2:], (like.rows, like.group), each[0].spans)
            chosen.append(grid[np.ix_(experts[rank], rows[rank], columns[rank])])
        fused = np.concatenate(chosen, axis=1)
        return fused if len(like.shape) == 3 else fused[0]

    return shard


def _quantize_blocks(tensor: Tensor, spans: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix's FP8 values, and the float32 scale of each block."""
    rows, columns = tensor.shape
    matrix = tensor.read().astype(np.float32)
    padded = np.pad(matrix, [(0, -rows % spans[0]), (0, -columns % spans[1])])
    blocks = padded.reshape(len(padded) // spans[0], spans[0], -1, spans[1])
    scales = np.maximum(np.abs(blocks).max(axis=(1, 3), keepdims=True) / FP8_MAX, MIN_SCALE)
    with np.errstate(invalid="ignore"):  # the loader refuses scales that are not finite
        blocks /= scales
        values = padded[:rows, :columns].clip(-FP8_MAX, FP8_MAX).astype(FP8)
    return values, scales[:, 0, :, 0]
