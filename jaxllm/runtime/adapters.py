"""Brings adapters from disk to host memory and on to the devices, while steps go on."""

import threading
from collections import OrderedDict
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoints.lora.rows import AdapterReader, AdapterRows
from jaxllm.layers.adapters import Region, regions
from jaxllm.runtime.devices import allocator
from jaxllm.runtime.stage import Stage
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import AdapterRef


class PoolWriter:
    """Copies a stage's layers of an adapter into a slot of that stage's LoRA pool."""

    def __init__(self, stage: Stage, everything: list[Region]) -> None:
        self._stage = stage
        self._upload: jax.ShapeDtypeStruct = stage.programs["set_adapter"].idle_inputs[0]
        own = {region.modules[0] for region in regions(stage.model, stage.layout)[0]}
        self._layers = [i for i, region in enumerate(everything) if region.modules[0] in own]
        self._columns = [slice(everything[i].column, everything[i].end) for i in self._layers]
        self._last_copy: jax.Array | None = None

    def fill(self, adapter: AdapterRows, slot: int) -> None:
        rows, count = adapter.rows, self._upload.shape[0]
        if len(rows) < count:
            rows = np.pad(rows, ((0, count - len(rows)), (0, 0)))
        for start in range(0, len(rows), count):
            start = min(start, len(rows) - count)
            self.wait()  # so that the devices hold one block at a time
            # Steps would queue behind a copy that waited for its transfer.
            block = self._sent(rows[start : start + count]).block_until_ready()
            where = np.array([slot, start], np.int32)
            self._last_copy = self._stage.run(
                "set_adapter", block, where, adapter.ranks[self._layers]
            )
            del block

    def wait(self) -> None:
        jax.block_until_ready(self._last_copy)
        self._last_copy = None

    def _sent(self, rows: np.ndarray) -> jax.Array:
        shape, devices = self._upload.shape, self._stage.layout.mesh.size
        by_device = rows.reshape(len(rows), devices, -1)

        def shard(index: Any) -> np.ndarray:
            whole = by_device[:, (index[1].start or 0) * devices // shape[1]]
            return np.concatenate([whole[:, columns] for columns in self._columns], axis=1)

        return jax.make_array_from_callback(shape, self._upload.sharding, shard)


class AdapterLoader:
    """Checks new adapters on one thread and fills slots on another, as checking can take long."""

    def __init__(self, reader: AdapterReader, host_slots: int, stages: list[Stage]) -> None:
        self.reader, self._host_slots = reader, host_slots
        self._pools = [PoolWriter(stage, reader.regions) for stage in stages]
        self._held: OrderedDict[AdapterRef, AdapterRows] = OrderedDict()  # least recent first
        self._holding = threading.Lock()
        self._checks = ThreadPoolExecutor(1, "jaxllm-adapter-checks")
        self._installs = ThreadPoolExecutor(1, "jaxllm-adapter-installs")
        self.alters_head: dict[int, bool] = {}  # by device slot

    def load(self, adapter: AdapterRef, slot: int | None) -> Future[None]:
        """Read an adapter into host memory and, with a slot, on to the devices."""
        return (self._checks if slot is None else self._installs).submit(self._load, adapter, slot)

    def touch(self, adapter: AdapterRef) -> None:
        with self._holding:
            if adapter in self._held:
                self._held.move_to_end(adapter)

    def trim(self, awaited: Container[AdapterRef]) -> None:
        """Evict the least recently used adapters from host memory, the `awaited` ones last."""
        with self._holding:
            for adapter in sorted(self._held, key=awaited.__contains__)[: -self._host_slots]:
                del self._held[adapter]

    def forget(self, adapter: AdapterRef) -> None:
        self._checks.submit(self._drop, adapter)  # behind its check, which may still be running

    def close(self) -> None:
        for thread in (self._checks, self._installs):
            thread.shutdown(cancel_futures=True)
        for pool in self._pools:
            pool.wait()
        self._held.clear()

    def _drop(self, adapter: AdapterRef) -> None:
        self.reader.forget(adapter)
        with self._holding:
            self._held.pop(adapter, None)

    def _load(self, adapter: AdapterRef, slot: int | None) -> None:
        held = self._held.get(adapter) or self.reader.read(adapter)
        with self._holding:
            self._held[adapter] = held
        if slot is not None:
            with allocator.explain_exhaustion(RequestError):
                self._install(held, slot)

    def _install(self, adapter: AdapterRows, slot: int) -> None:
        for pool in self._pools:
            pool.fill(adapter, slot)
        self.alters_head[slot] = adapter.alters_head
