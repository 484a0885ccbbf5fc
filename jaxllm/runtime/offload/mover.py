"""Moves one stage's pages, or its snapshots, in blocks between its devices and host memory."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from operator import itemgetter
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np

from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.device_memory import zeros_for_abstract
from jaxllm.runtime.offload.programs import PAGES, CopyPrograms
from jaxllm.runtime.offload.slots import HostSlots
from jaxllm.runtime.stage import Stage
from jaxllm.types.offload import HostCopy, Move


@dataclass(slots=True)
class _Buffer:
    arrays: list[jax.Array]
    scattered: jax.Array | None = None  # is ready when the last program that reads them has run


class Mover:
    """A block crosses the bus between a buffer and its slots, on a thread, beside the steps.

    Only the programs that fill and empty a buffer touch the cache. They take their turn among the
    steps, so JAX keeps them in order. A buffer is held from its program to its copy, which may be
    two steps apart: hence there are many.
    """

    def __init__(self, stage: Stage, programs: CopyPrograms, compiler: Compiler) -> None:
        self._stage, self.programs, self.compiler = stage, programs, compiler
        self.slots = HostSlots(programs)
        self._read_name, self._write_name = programs.names
        self._buffers: list[_Buffer] = []
        self._free: SimpleQueue[_Buffer] = SimpleQueue()
        self._storing = ThreadPoolExecutor(2, "jaxllm-offload-stores")
        # Loads hold no more than half the buffers, as a step waits until its stores have one.
        self._loading = ThreadPoolExecutor(programs.pool.buffers // 2, "jaxllm-offload-loads")

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    def allocate_buffers(self) -> None:
        if not self._buffers:
            like = [self.programs.buffer] * self.programs.pool.buffers
            self._buffers = list(map(_Buffer, jax.block_until_ready(zeros_for_abstract(like))))
            for buffer in self._buffers:
                self._free.put(buffer)

    def free_buffers(self) -> None:
        """Call it only while no copy is under way."""
        buffers, self._buffers, self._free = self._buffers, [], SimpleQueue()
        for buffer in buffers:
            with suppress(RuntimeError, ValueError):  # a copy that failed has said so
                jax.block_until_ready(buffer.scattered)
            for array in buffer.arrays:
                array.delete()

    def start(self, copy: HostCopy) -> list[Future[None]]:
        """Start this stage's part of a copy. Only stores that lack a free buffer wait here."""
        moves = copy.pages if self.programs.field == PAGES else copy.states
        if not copy.has_loads:
            return [self._start_store(block) for block in self._blocks(moves.stores)]
        evicted = dict(moves.stores)
        return [self._loading.submit(self._load, b, evicted) for b in self._blocks(moves.loads)]

    def warm_up(self, name: str) -> None:
        (self._gather if name == self._read_name else self._scatter)(self._buffers[0], [])
        jax.block_until_ready([self._buffers[0].arrays, self._buffers[0].scattered])
        self._stage.check_tail()

    def close(self) -> None:
        self._storing.shutdown()  # first, as loads may wait for their buffers
        self._loading.shutdown(cancel_futures=True)
        self.free_buffers()
        self.slots.close()
        self.compiler.close()

    def _blocks(self, moves: list[Move]) -> Iterator[tuple[Move, ...]]:
        """Cut moves into blocks, in order of slots, so that consecutive ones are one transfer."""
        return batched(sorted(moves, key=itemgetter(1)), self.programs.pool.block)

    def _start_store(self, block: tuple[Move, ...]) -> Future[None]:
        pages, slots = map(list, zip(*block, strict=True))
        buffer = self._free.get()
        try:
            self._gather(buffer, pages)
        except BaseException:
            self._free.put(buffer)
            raise
        return self._storing.submit(self._finish_store, buffer, slots)

    def _finish_store(self, buffer: _Buffer, slots: list[int]) -> None:
        try:
            self.slots.copy(buffer.arrays, slots, to_host=True)
        finally:
            self._free.put(buffer)

    def _load(self, block: tuple[Move, ...], evicted: dict[int, int]) -> None:
        """Load a block, after storing what its pages hold. `evicted` has their slots, by page."""
        pages, slots = map(list, zip(*block, strict=True))
        leaving = sorted(filter(evicted.__contains__, pages), key=evicted.__getitem__)
        buffer = self._free.get()
        try:
            if leaving:
                self._gather(buffer, leaving)
                self.slots.copy(buffer.arrays, [evicted[page] for page in leaving], to_host=True)
            jax.block_until_ready(buffer.scattered)
            self.slots.copy(buffer.arrays, slots, to_host=False)
            self._scatter(buffer, pages)
        finally:
            self._free.put(buffer)

    def _gather(self, buffer: _Buffer, pages: list[int]) -> None:
        program, index = self.compiler[self._read_name], self._padded(pages)

        def read(arrays: Any) -> tuple[Any, list[jax.Array]]:
            return arrays, program(arrays, buffer.arrays, index)

        buffer.arrays = self._stage.run_on(self.programs.field, read)

    def _scatter(self, buffer: _Buffer, pages: list[int]) -> None:
        program, index = self.compiler[self._write_name], self._padded(pages)
        buffer.scattered = self._stage.run_on(
            self.programs.field, lambda arrays: program(arrays, buffer.arrays, index)
        )

    def _padded(self, pages: list[int]) -> jax.Array:
        """Return a whole block of distinct pages, of which the padding is past the end."""
        index = np.arange(self.programs.pool.block, dtype=np.int32) + self.programs.num_pages
        index[: len(pages)] = pages
        return self._stage.put(index)


def all_of(futures: list[Future[None]]) -> Future[None]:
    """Return a future that ends when all these have, with the first error among them."""
    joined: Future[None] = Future()
    left = list(futures)

    def advance(ended: Future[None] | None = None) -> None:
        while left:
            if not (future := left.pop()).done():
                future.add_done_callback(advance)
                return
        errors = (each.exception() for each in futures if not each.cancelled())
        if error := next(filter(None, errors), None):
            joined.set_exception(error)
        else:
            joined.set_result(None)

    advance()
    return joined
