"""Weights that one kernel cannot multiply by alone."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import PADDING, Axis, Layout
from jaxllm.types.errors import ConfigError
from pallas_kernels.matrix import Composite, Product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Concatenated(Composite):
    """A fused weight whose parts differ in format, and so are multiplied one by one."""

    parts: tuple[Any, ...]  # a matrix for each of the weight's sources

    def multiply(self, x: jax.Array, product: Product) -> jax.Array:
        return jnp.concatenate([product(x, part) for part in self.parts], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gathered(Composite):
    """A weight that is sharded by its inputs, but not as they are. Each device gathers them all.

    The weight's `order` then picks its own from those, which are in the checkpoint's order and
    padded with zeros to the weight's whole width.
    """

    weight: Any
    # The ranges of the devices' inputs, side by side, that are not padding.
    runs: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    padding: int = field(metadata={"static": True})

    @classmethod
    def of(cls, weight: Any, inputs: Axis, layout: Layout) -> Self:
        """Wrap a weight that is sharded along `inputs.evenly`, for x sharded along `inputs`."""
        if layout.ranks > 1 and inputs.unit:
            raise ConfigError(
                "The checkpoint's attention weights are in activation order, which its config.json "
                "does not say, and attention data parallelism cannot split those. Use "
                "--tensor-parallel-size in the place of --data-parallel-size."
            )
        width = layout.indices(inputs.evenly).size
        if inputs == inputs.evenly:  # the padding is at the end, and zero already
            return cls(weight, ((0, width),), 0)
        is_real = np.pad(layout.indices(inputs).ravel() != PADDING, 1)
        runs = np.flatnonzero(np.diff(is_real)).reshape(-1, 2).tolist()
        return cls(
            weight, tuple((start, stop) for start, stop in runs), width - layout.size(inputs)
        )

    def multiply(self, x: jax.Array, product: Product) -> jax.Array:
        x = mesh.gather_columns(x)
        x = jnp.concatenate([x[:, start:stop] for start, stop in self.runs], axis=1)
        return product(jnp.pad(x, ((0, 0), (0, self.padding))), self.weight)
