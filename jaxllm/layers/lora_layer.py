"""The products that layers call, which LoRA adapters can alter."""

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Axis
from pallas_kernels.linear import linear
from pallas_kernels.lora import adapted_embedding, adapted_experts, adapted_linear
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.lora_pool.segments import Owners
from pallas_kernels.matrix import Matrix
from pallas_kernels.moe import Routes, run_experts
from pallas_kernels.target import Gpu


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoraLayer:
    """A product that adapters can alter. Until `bind` gives it some, it is the plain product."""

    inputs: Axis = field(metadata={"static": True})
    # Each part's axis, and in a fused layer the name of the module that it stands for.
    outputs: tuple[tuple[str | None, Axis], ...] = field(metadata={"static": True})
    gpu: Gpu | None = field(metadata={"static": True})
    stacked: bool = field(default=False, metadata={"static": True})  # a product for each expert
    adapters: Adapters | None = None
    owners: Owners | None = None  # if stacked

    def linear(self, x: jax.Array, weight: Matrix, **options: Any) -> jax.Array:
        """Run the `linear` kernel, with each token's adapter."""
        if self.adapters is None:
            return linear(x, weight, gpu=self.gpu, **options)
        return adapted_linear(x, weight, self.adapters, **self._settings, **options)

    def experts(
        self,
        x: jax.Array,
        weights: tuple[Matrix, Matrix],
        after: "LoraLayer",
        routes: Routes,
        **options: Any,
    ) -> jax.Array:
        """Run `run_experts` with adapters. This is the first product's layer, `after` the other."""
        if self.adapters is None or after.adapters is None or self.owners is None:
            return run_experts(x, *weights, routes, gpu=self.gpu, **options)
        both = (self.adapters, after.adapters)
        return adapted_experts(x, weights, both, self.owners, routes, **self._settings, **options)

    def embedding(self, y: jax.Array, rows: jax.Array) -> jax.Array:
        """Add adapters to y [tokens, hidden], this device's lookups of `rows` [tokens]."""
        if self.adapters is None:
            return y
        return adapted_embedding(y, rows, self.adapters, **self._settings)

    @property
    def _settings(self) -> dict[str, Any]:
        """The kernels' options.

        Fully sharded, a device has only part of A x, and B needs all of it.
        """
        windows = self.adapters and (self.adapters.first_input, self.adapters.first_output)
        return {"gpu": self.gpu, "combine": mesh.all_reduce if jax.tree.leaves(windows) else None}
