"""Passes a step's activations from one stage to the next, from device to device."""

from contextlib import ExitStack

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.parallel.mesh import PIPELINE, pair_mesh, pass_on
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.stage import Stage


class TransferPrograms:
    """A transfer program for each token bucket. Each takes both stages' `State.hidden`, joined."""

    def __init__(self, sender: Layout, receiver: Layout, either: Programs) -> None:
        self.mesh = pair_mesh(sender.mesh, receiver.mesh)
        rows, width = either.state.hidden.shape
        self.sharding = NamedSharding(self.mesh, PartitionSpec(PIPELINE))
        self.both = jax.ShapeDtypeStruct((2 * rows, width), sender.dtype, sharding=self.sharding)
        self.names = [f"handover_{tokens}" for tokens in either.token_buckets]
        self.first_needed = self.names[:1]
        self.facts: list[object] = [self.both]

    def trace(self, name: str) -> jax.stages.Traced:
        tokens, spec = int(name.removeprefix("handover_")), self.sharding.spec

        def on_each_device(hidden: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice(hidden, pass_on(hidden[:tokens]), (0, 0))

        on_each_device.__name__ = name  # as profiles show it
        sharded = jax.shard_map(on_each_device, mesh=self.mesh, in_specs=spec, out_specs=spec)
        return jax.jit(sharded, donate_argnums=0, out_shardings=self.sharding).trace(self.both)


class PipelineTransfer:
    """Runs the transfer between two stages, on every host that has devices in either."""

    def __init__(self, programs: TransferPrograms, compiler: Compiler, here: list[Stage]) -> None:
        self.programs, self.compiler, self._stages = programs, compiler, here

    def run(self, name: str) -> jax.Array:
        program, like = self.compiler[name], self.programs.both
        with ExitStack() as stack:
            lent = [stack.enter_context(stage.lending_hidden()) for stage in self._stages]
            copies = [copy for each in lent for copy in each]
            both = program(
                jax.make_array_from_single_device_arrays(like.shape, like.sharding, copies)
            )
            successors = {shard.device: shard.data for shard in both.addressable_shards}
            for stage, each in zip(self._stages, lent, strict=True):
                each[:] = [successors[device] for device in stage.layout.mesh.local_devices]
        return both

    def warm_up(self, name: str) -> None:
        self.run(name).block_until_ready()

    def close(self) -> None:
        self.compiler.close()
