"""The base of the formats that load into `GroupQuantized`. Each adds only its stored tensors."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.config.quantization import GroupScheme
from jaxllm.parallel.composite import Gathered
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight
from jaxllm.quantization.groups import dummy
from jaxllm.quantization.groups.matrix import GroupMatrix
from jaxllm.quantization.groups.shards import SortedCodes, device_group, grid_shards, order_shards
from jaxllm.quantization.interface import ModuleTensors, Part, Shards, Transfer, WeightFormat
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Tensor, Transposed, misshapen, split_rows
from pallas_kernels.mixed_input import MIN_GROUP, Element, GroupQuantized, pack_codes, words_for

type Layouts = GroupQuantized | Gathered


def _pack(codes: jax.Array, element: Element) -> list[jax.Array]:
    return [pack_codes(codes, element)]


# One object each, since programs are cached by it.
_PACKERS = {element: partial(_pack, element=element) for element in get_args(Element.__value__)}


@dataclass(frozen=True)
class GroupFormat(WeightFormat):
    scheme: GroupScheme

    # Each kind of tensor that has values for each output, and the axis that the outputs lie along.
    output_axes: ClassVar[Mapping[str, int]]
    # The scales of activations, which are not quantized here.
    input_kinds: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def matrix(self, tensors: ModuleTensors) -> GroupMatrix:
        """Take a module's tensors and check their headers."""

    def open(self, tensors: ModuleTensors) -> Tensor:
        for kind in self.input_kinds:
            tensors.drop(kind)
        return replace(self.matrix(tensors), originals=tensors.taken)

    def settled(self, matrices: Sequence[Tensor]) -> GroupScheme:
        if not self.scheme.order:
            return self.scheme
        orders = [cast(GroupMatrix, matrix).read_order() for matrix in matrices]
        if all(order is None for order in orders):  # as with GPTQ's `static_groups`
            return replace(self.scheme, order=None)
        each = (b"-" if order is None else order.tobytes() for order in orders)
        return replace(self.scheme, order=hashlib.sha256(b"".join(each)).hexdigest()[:16])

    def split(self, kind: str, tensor: Tensor, outputs: Sequence[int]) -> list[Tensor]:
        axis = {"weight": 0, "bias": 0, **self.output_axes}.get(kind)
        if axis is None or tensor.shape in ((), (1,), (1, 1)):
            return [tensor] * len(outputs)
        rows = Transposed(tensor) if axis else tensor
        sizes = [size * rows.shape[0] / sum(outputs) for size in outputs]  # they may be packed
        if not all(size.is_integer() for size in sizes):
            raise misshapen(tensor, f"it must divide into parts of {list(outputs)} outputs")
        parts = split_rows(rows, [*map(int, sizes)])
        return [Transposed(part) for part in parts] if axis else parts

    def export(self, matrices: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        each = [cast(GroupMatrix, matrix).originals for matrix in matrices]
        return {kind: [own[kind] for own in each] for kind in each[0]}

    def check_update(self, parts: Sequence[Sequence[Tensor]]) -> None:
        given = [matrix for matrices in parts for matrix in matrices]
        if other := next((one for one in given if not isinstance(one, GroupMatrix)), None):
            raise ConfigError(
                f"{other.name} runs in {self.scheme.name}, and jaxllm does not quantize to that. "
                "Give its quantized tensors, with those of all the projections and experts that "
                "it is fused with, or serve the unquantized model."
            )
        if len({self.settled(matrices) for matrices in parts}) > 1:
            raise ConfigError(
                f"{given[0].name} differs in activation order from a projection that it is fused "
                "with. Start a new engine on that checkpoint."
            )

    def abstract(self, weight: Weight, layout: Layout) -> Layouts:
        *stacked, _, inputs = axes = weight.sources[0].axes
        scheme, dense = self.scheme, weight.get_value()
        *rows, _ = dense.sharding.shard_shape(dense.shape)
        is_cut = layout.is_split(inputs) and layout.mesh.size > 1
        is_too_fine = device_group(inputs, scheme.group, layout) < MIN_GROUP  # as odd heads cut it
        gathers = is_cut and (scheme.order or is_too_fine)
        own = inputs.evenly if gathers else inputs
        width, group = layout.local_size(own), device_group(own, scheme.group, layout)
        split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), None)

        def leaf(columns: int, dtype: Any) -> Any:
            return layout.array((*rows, columns), dtype, split)

        groups, is_integer = -(-width // group), scheme.element.startswith("int")
        matrix = GroupQuantized(
            words=leaf(words_for(width, scheme.element), jnp.int16),
            scales=leaf(groups, layout.dtype if is_integer else jnp.uint8),
            element=scheme.element,
            inputs=width,
            group=group,
            zeros=leaf(groups, jnp.uint8) if scheme.zero_points else None,
            row_scales=leaf(1, jnp.float32) if scheme.element == "nvfp4" else None,
            order=_abstract_order((*stacked, own), layout) if scheme.order or gathers else None,
        )
        return Gathered.of(matrix, inputs, layout) if gathers else matrix

    def outputs_per_row(self, like: Layouts) -> tuple[int, ...]:
        return (1,) * len(jax.tree.leaves(like))

    def transfer(self, like: Layouts, layout: Layout) -> Transfer:
        words: Any = (matrix := _matrix(like)).words
        width = matrix.inputs * words.shape[-1] // words.sharding.shard_shape(words.shape)[-1]
        codes = words.update(shape=(*words.shape[:-1], width), dtype=jnp.uint8)
        return Transfer(codes, (words,), _PACKERS[matrix.element], by_rows=True)

    def values(self, matrix: Tensor) -> Tensor:
        return SortedCodes(cast(GroupMatrix, matrix))

    def small_leaves(self, parts: Sequence[Part], like: Layouts, layout: Layout) -> list[Shards]:
        matrix: Any = _matrix(like)

        def grid(leaf: Any, read: Any, group: int = matrix.group) -> Any:
            return leaf and grid_shards(parts, read, leaf, group, layout)

        def scales(stored: GroupMatrix) -> np.ndarray:
            if not self.scheme.zero_points:
                stored.read_zeros()  # which refuses any that the devices would not have
            return stored.read_scales()

        def global_scale(stored: GroupMatrix) -> np.ndarray:
            return np.full((stored.shape[0], 1), stored.read_global_scale())

        shards = replace(
            matrix,
            words=None,
            scales=grid(matrix.scales, scales),
            zeros=grid(matrix.zeros, GroupMatrix.read_zeros),
            row_scales=grid(matrix.row_scales, global_scale, matrix.inputs),
            order=matrix.order and order_shards(parts[0], matrix.order, layout),
        )
        return jax.tree.leaves(shards)

    def dummy(self, normal: jax.Array, like: Layouts) -> list[jax.Array]:
        return jax.tree.leaves(dummy.drawn(normal, _matrix(like)))

    def decoded_dummy(self, normal: jax.Array) -> jax.Array:
        return dummy.decoded(normal, self.scheme.element)


def _matrix(like: Layouts) -> GroupQuantized:
    return like.weight if isinstance(like, Gathered) else like


def _abstract_order(axes: tuple[Axis, ...], layout: Layout) -> Any:
    split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), None)
    return layout.array((*map(layout.local_size, axes),), jnp.int32, split)
