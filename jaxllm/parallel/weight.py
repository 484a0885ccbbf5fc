"""A parameter that knows which checkpoint tensors fill it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.parallel.composite import Concatenated
from jaxllm.parallel.sharding import Axis, Layout


class Source(NamedTuple):
    """One checkpoint tensor."""

    axes: tuple[Axis, ...]
    # In a fused weight, the module that the checkpoint has in place of ours. It is not a full name,
    # so that layers of one kind are equal as pytrees and are traced once.
    module: str | None = None


class Weight(nnx.Param):
    """A parameter. Each device holds its shard of every source, in turn along the outputs."""

    sources: tuple[Source, ...]
    is_scale: bool  # as a norm's weight, which dummy weights leave at one
    offset: float  # added to what is stored. The sum is held in float32, which keeps it exact.

    @classmethod
    def abstract(
        cls,
        layout: Layout,
        *sources: Source,
        is_scale: bool = False,
        offset: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> "Weight":
        axes = sources[0].axes
        shape, outputs = list(map(layout.local_size, axes)), max(0, len(axes) - 2)
        shape[outputs] = sum(layout.local_size(source.axes[outputs]) for source in sources)
        split = next((i for i, axis in enumerate(axes) if layout.is_split(axis)), None)
        array = layout.array((*shape,), jnp.float32 if offset else dtype or layout.dtype, split)
        return cls(array, sources=sources, is_scale=is_scale, offset=offset)


class SlicedWeight(Weight):
    """A matrix that kernels read a few rows at a time, so that it can have no packed copy."""


def cache_scales(layout: Layout) -> Weight:
    """Return the float32 [2] weight by which an FP8 cache's keys and values are divided."""
    array = layout.array((2,), jnp.float32)
    return Weight(array, sources=(Source(()),), is_scale=True, offset=0.0)


def value_of(weight: Weight | None) -> jax.Array | None:
    return None if weight is None else weight.get_value()


def checkpoint_name(path: Any, module: str | None) -> str:
    """Return the name of the module at a pytree path, or of its fused part `module`."""
    *parents, own = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return ".".join([*parents, module or own])


def named_weights(model: nnx.Module) -> list[tuple[Weight, list[str]]]:
    """Return each weight with its sources' names, in the order of `jax.tree.leaves(model)`.

    Each part of a `Concatenated` counts as a weight, so that every one has a single format.
    """

    def names(path: Any, weight: Weight) -> list[str]:
        modules = [checkpoint_name(path[:-1], source.module) for source in weight.sources]
        return [f"{module}.{path[-1].name}" for module in modules]

    found = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, Weight))
    return [(part, names(path, part)) for path, weight in found for part in _parts(weight)]


def _parts(weight: Weight) -> list[Weight]:
    if not isinstance(value := weight.get_value(), Concatenated):
        return [weight]
    each = zip(value.parts, weight.sources, strict=True)
    return [Weight(part, sources=(source,), is_scale=False, offset=0.0) for part, source in each]
