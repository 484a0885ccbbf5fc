"""Lays an adapter's matrices out on the host as the devices' LoRA pool holds them."""

import hashlib
import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from jaxllm.checkpoints.lora.peft import Adaptable, LowRank, read_adapter
from jaxllm.checkpoints.lora.peft_experts import of_expert
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.hub.adapter_files import stamp
from jaxllm.layers import adapters
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.types.errors import RequestError
from jaxllm.types.lora import AdapterArrays
from jaxllm.types.requests import AdapterRef
from pallas_kernels.lora_pool.adapters import count_columns


class AdapterRows(NamedTuple):
    rows: np.ndarray  # [highest rank, devices * columns]
    ranks: np.ndarray  # int32 [LoRA layers]
    alters_head: bool


def _untouched_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros that take memory only where written. NumPy's huge pages would take more."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class AdapterReader:
    """Reads adapters for a whole model on one mesh. `base` is None with dummy weights.

    With `own_copies`, the files are not those that were stamped, but this host's copies of them.
    """

    def __init__(
        self, model: Any, layout: Layout, base: Checkpoint | None, *, own_copies: bool = False
    ) -> None:
        self._layout, self._base, self._own_copies = layout, base, own_copies
        self.regions, self._columns = adapters.regions(model, layout)
        self._indices = cache(partial(adapters.indices, layout))
        placed, moe = {region.modules[0] for region in self.regions}, layout.model.moe
        size = cache(layout.size)
        shapes: dict[str, tuple[int, int]] = {}
        untargeted: set[str] = set()
        for layer, modules, _ in adapters.lora_layers(model):
            own = {
                of_expert(module, expert): (size(layer.inputs), size(axis))
                for module, (_, axis) in zip(modules, layer.outputs, strict=True)
                for expert in (range(size(Axis.EXPERTS)) if layer.stacked else [None])
            }
            shapes |= own
            untargeted.update(() if modules[0] in placed else own)
        sees_images = layout.model.vision is not None
        self.adaptable = Adaptable(shapes, layout.model.names, moe, untargeted, sees_images)
        self._digests: dict[AdapterRef, bytes] = {}
        self._arrays: dict[AdapterRef, AdapterArrays] = {}

    def offer(self, adapter: AdapterRef, arrays: AdapterArrays) -> None:
        self._arrays[adapter] = arrays

    def distrust_tables(self) -> None:
        """Note that the model's embedding or head is no longer the checkpoint's."""
        self.adaptable = self.adaptable._replace(tables_updated=True)

    def read(self, adapter: AdapterRef) -> AdapterRows:
        """Return an adapter's rows, the same ones every time, or raise RequestError."""
        try:
            rows = self._read(self._as_stamped_here(adapter))
        except RequestError:
            if adapter in self._arrays or (same := self._read_restamped(adapter)) is None:
                raise
            rows = same
        if adapter not in self._digests:
            self._digests[adapter] = self._digest(rows)
        return rows

    def digest(self, adapter: AdapterRef) -> bytes | None:
        """Return the hash of an adapter's weights as they were first read."""
        return self._digests.get(adapter)

    def forget(self, adapter: AdapterRef) -> None:
        self._digests.pop(adapter, None)
        self._arrays.pop(adapter, None)

    def _digest(self, adapter: AdapterRows) -> bytes:
        """Hash the rows in use. The others may be gigabytes of zeros that take no memory."""
        digest = hashlib.sha256(adapter.ranks)
        rows = adapter.rows.reshape(len(adapter.rows), -1, self._columns).swapaxes(0, 1)
        for region, rank in zip(self.regions, adapter.ranks, strict=True):
            digest.update(rows[:, :rank, region.column : region.end].copy().view(np.uint8))
        return digest.digest()

    def _as_stamped_here(self, adapter: AdapterRef) -> AdapterRef:
        if not self._own_copies or adapter in self._digests or adapter in self._arrays:
            return adapter
        return structs.replace(adapter, stamp=stamp(Path(adapter.folder)))

    def _read_restamped(self, adapter: AdapterRef) -> AdapterRows | None:
        """Return the rows if only the files' stamp has changed, as by chmod or a hard link."""
        with suppress(RequestError):
            digest, now = self._digests.get(adapter), stamp(Path(adapter.folder))
            if digest and now != adapter.stamp:
                rows = self._read(structs.replace(adapter, stamp=now))
                return rows if self._digest(rows) == digest else None
        return None

    def _read(self, adapter: AdapterRef) -> AdapterRows:
        assert self._layout.lora is not None
        max_rank, arrays = self._layout.lora.max_rank, self._arrays.get(adapter)
        pairs = read_adapter(adapter, self.adaptable, max_rank, self._base, arrays)
        highest = max(len(pair.a) for pair in pairs.values())
        rows = _untouched_zeros(
            (highest, self._layout.mesh.size, self._columns), self._layout.dtype
        )
        ranks = [
            max(self._fill(rows, region, *place, pairs, adapter) for place in self._places(region))
            for region in self.regions
        ]
        alters_head = any(
            rank and region.layer.outputs[0][1] is Axis.VOCAB
            for rank, region in zip(ranks, self.regions, strict=True)
        )
        return AdapterRows(rows.reshape(len(rows), -1), np.array(ranks, np.int32), alters_head)

    def _places(self, region: adapters.Region) -> Iterator[tuple[int | None, slice, int]]:
        """Yield each expert, its devices and its first column. A dense layer counts as one."""
        if not region.layer.stacked:
            yield None, slice(None), region.column
            return
        held, width = (
            self._indices(Axis.EXPERTS, False),
            count_columns(region.inputs, region.outputs),
        )
        for expert in range(held.max() + 1):
            devices, places = np.nonzero(held == expert)
            yield expert, slice(devices[0], devices[-1] + 1), region.column + places[0] * width

    def _fill(
        self,
        rows: np.ndarray,
        region: adapters.Region,
        expert: int | None,
        devices: slice,
        column: int,
        pairs: Mapping[str, LowRank],
        adapter: AdapterRef,
    ) -> int:
        """Write one expert's part of a region into `rows`, and return its highest rank."""
        parts, rank = len(region.modules), 0
        ends = np.cumsum([region.inputs] * parts + [*region.outputs])
        pieces = np.split(rows[:, devices, column:], ends, axis=2)
        for part, name in enumerate(region.modules):
            if (pair := pairs.get(module := of_expert(name, expert))) is None:
                continue
            rank = max(rank, len(pair.a))
            for piece, matrix, scale, axis in (
                (pieces[part], pair.a, 1.0, region.layer.inputs),
                (pieces[parts + part], pair.b.T, pair.scale, region.layer.outputs[part][1]),
            ):
                # With one more column, of zeros, which is where the padding's index points.
                wide = np.zeros((len(matrix), matrix.shape[1] + 1), np.float32)
                wide[:, :-1] = matrix
                with np.errstate(over="ignore", invalid="ignore"):
                    narrow = (wide * np.float32(scale)).astype(rows.dtype)
                if not np.isfinite(narrow).all():
                    raise RequestError(
                        f"The adapter {adapter.name!r} has values for {module} that overflow "
                        f"{rows.dtype}. Check its lora_alpha, or use --dtype bfloat16."
                    )
                taken = self._indices(axis, region.windowed)[devices]
                piece[: len(matrix)] = narrow.take(taken, axis=1)
        return rank
