"""One stage of a pipeline, or a whole model, on its devices."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx

from jaxllm.runtime.compile.calling import Call, Replicate
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.device_memory import DeviceMemory, zeros_for_abstract
from jaxllm.runtime.weights import Weights


class Stage:
    """Runs its programs by name, in the order of the calls, without waiting for their results."""

    def __init__(self, model: nnx.Module, programs: Programs, compiler: Compiler) -> None:
        self.model, self.programs, self.compiler = model, programs, compiler
        self.layout = programs.layout
        self.put = Replicate(self.layout.mesh)
        self._held = DeviceMemory(programs, Weights(model, self.layout))
        self._calls: dict[str, Call] = {}
        self._running = threading.Lock()  # adapters are installed from a thread of their own

    def run(self, name: str, *inputs: Any) -> Any:
        programs, held = self.programs, self._held
        if is_first_run := name not in self._calls:
            weights = jax.tree.leaves(programs.weights_for(name, held.weights.leaves, held.packed))
            self._calls[name] = Call(self.compiler[name], weights, self.put)
        with self._running:
            state, result = self._calls[name](programs.state_for(name, held.state), *inputs)
            # Only the body is handed these two.
            held.state = state._replace(
                caches=state.caches or held.state.caches,
                memories=state.memories or held.state.memories,
            )
            if is_first_run and state.caches:
                held.check_tail()
        if programs[name].read_by_host:
            for array in jax.tree.leaves(result):
                array.copy_to_host_async()
        return result

    def warm_up(self, name: str) -> None:
        """Run a program on idle inputs, which loads its kernels and records its CUDA graph."""
        self.run(name, *zeros_for_abstract(self.programs[name].idle_inputs))
        jax.block_until_ready(self._held.state)

    def hand_over_tail(self, copy_is_gone: bool) -> None:
        """Give the cache's tail to KV pages or to the packed weights. A change blocks."""
        if copy_is_gone != self._held.copy_is_gone:
            with self._running:
                self._held.hand_over_tail(copy_is_gone)

    def is_running(self) -> bool:
        with self._running:
            hidden: Any = self._held.state.hidden
            return hidden is not None and not hidden.is_ready()

    @contextmanager
    def lending_hidden(self) -> Iterator[list[jax.Array]]:
        """Yield this host's shards of `State.hidden` in a list, where the caller replaces them."""
        with self._running:
            like = self._held.state.hidden
            copies = [shard.data for shard in like.addressable_shards]
            yield copies
            hidden = jax.make_array_from_single_device_arrays(like.shape, like.sharding, copies)
            self._held.state = self._held.state._replace(hidden=hidden)

    def run_on[T](self, field: str, program: Callable[[Any], tuple[Any, T]]) -> T:
        """Run a program that takes one field of the state and returns its successor first."""
        with self._running:
            state = self._held.state
            successor, result = program(getattr(state, field))
            self._held.state = state._replace(**{field: successor})
        return result

    @contextmanager
    def reading(self) -> Iterator[DeviceMemory]:
        """Yield the weights and the state, for another stage's program to read."""
        with self._running:
            yield self._held

    def check_tail(self) -> None:
        with self._running:
            self._held.check_tail()

    def why_not_ready(self) -> str | None:
        return self._held.why_not_ready()

    def device_memory(self) -> DeviceMemory:
        """Return the stage's device memory, for a caller that is about to change it."""
        self._calls.clear()  # they have the old weights bound
        return self._held

    def close(self) -> None:
        self.device_memory().close()
        self.compiler.close()
