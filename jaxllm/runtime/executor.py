"""Runs step plans on this host's devices."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.checkpoints.update import Update
from jaxllm.runtime.adapters import AdapterLoader
from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.compile.programs import FINISHED_ROWS
from jaxllm.runtime.devices import allocator
from jaxllm.runtime.drafting.drafter import Drafter, VerifyingHead
from jaxllm.runtime.drafting.stage import HeadStage
from jaxllm.runtime.heads.head import Finish, Head, NoHead, ReadResult
from jaxllm.runtime.heads.pooling import PoolingHead
from jaxllm.runtime.heads.sampling import SamplingHead
from jaxllm.runtime.offload.mover import Mover, all_of
from jaxllm.runtime.offload.portable import PortableSlots
from jaxllm.runtime.ranks import create_planner
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching, metadata, routed_experts
from jaxllm.runtime.step.tile_positions import TilePositions
from jaxllm.runtime.transfer import PipelineTransfer
from jaxllm.speculation import DraftModel, create_proposer
from jaxllm.types.errors import EngineError, RequestError
from jaxllm.types.lora import AdapterArrays
from jaxllm.types.offload import HostCopy
from jaxllm.types.requests import AdapterRef
from jaxllm.types.step import KV_CACHE, NO_ADAPTER, Admission, Mask, Residuals, StepPlan, StepResult

type Part = Stage | PipelineTransfer | Mover

_NO_BUFFERS = "The buffers for KV offload found no room on waking. Call wake_up() again."


class _Begun(NamedTuple):
    is_running: Callable[[], bool]
    sample: Finish


class DeviceExecutor:
    """Implements `Executor` on this host's devices.

    Dispatching does not wait for the devices, so the host plans a step while the last one runs. It
    waits only for a draft model's tokens, and when the packed weights are evicted or restored.

    `route` has the stages and transfers that this host has devices in, in pipeline order. With
    several hosts, each must be given the same calls, and only those in the last stage have results.
    """

    def __init__(
        self,
        route: list[Stage | PipelineTransfer],
        adapters: AdapterLoader | None,
        check_update: Callable[[Mapping[str, Any] | Path], Update],
        draft: "DeviceExecutor | HeadStage | None" = None,
        movers: Sequence[Mover] = (),
    ) -> None:
        self.route, self.adapters, self._check_update = route, adapters, check_update
        self.stages = [part for part in route if isinstance(part, Stage)]
        first, last = self.stages[0], self.stages[-1]
        self.capacity, self._token_buckets = first.programs.capacity, first.programs.token_buckets
        self._slots = batching.SlotSettings(self.capacity)
        self._tiles = TilePositions(self.capacity.max_num_seqs) if self.capacity.tiles else None
        self._attention = create_planner(first.programs)
        altered = adapters.alters_head if adapters else {}
        self._head: Head = NoHead()
        if last.layout.is_last and (pooler := last.layout.model.pooler):
            self._head = PoolingHead(last, pooler, altered)
        elif last.layout.is_last:
            self._head = SamplingHead(last, self._slots, altered)
        self._draft_stages: list[Stage] = []
        self._drafter, draft_model = None, None
        if isinstance(draft, HeadStage):
            self._drafter, self._draft_stages = Drafter(draft, self._slots), [draft]
            self._head = VerifyingHead(last, self._slots, altered, self._drafter)
        elif draft is not None:
            draft_model = DraftModel(draft, first.layout.model.vocab_size)
            self._draft_stages = draft.stages
        self._proposer = create_proposer(self.capacity, draft_model)
        self.movers = movers
        self.portable: PortableSlots  # with KV transfer, once the movers have their slots
        # All that has programs. Movers come first, as they must stop before the stages close.
        self.parts: list[Part] = [*movers, *route, *self._draft_stages]

    def dispatch(self, plan: StepPlan) -> ReadResult:
        with allocator.explain_exhaustion(EngineError):
            placed, routes = self._forward(plan)
            return partial(self._read, self._head.dispatch(placed), placed, routes)

    def begin(self, plan: StepPlan) -> _Begun:
        with allocator.explain_exhaustion(EngineError):
            placed, routes = self._forward(plan)
            finish = self._head.begin(plan, placed)

        def sample(masks: Mapping[int, Mask | None]) -> ReadResult:
            with allocator.explain_exhaustion(EngineError):
                return partial(self._read, finish(masks), placed, routes)

        return _Begun(self.stages[0].is_running, sample)

    def observe(self, plan: StepPlan) -> tuple[StepResult, Residuals]:
        with allocator.explain_exhaustion(EngineError):
            placed, streams = self._forward(plan, "observe")
            result = self._head.dispatch(placed)()
        by_layer = {
            layer: np.asarray(x, np.float32)
            for stage, stream in zip(self.stages, streams, strict=True)
            for layer, x in enumerate(stream, stage.layout.layers.start)
        }
        return result, {
            chunk.slot: {n: x[end - len(chunk.token_ids) : end] for n, x in by_layer.items()}
            for chunk, end in zip(placed.chunks, placed.ends, strict=True)
        }

    def start_copy(self, copy: HostCopy) -> Future[None]:
        with allocator.explain_exhaustion(EngineError):
            if copy.has_loads:
                self._hand_over_tail(copy.copy_is_gone)
            return all_of([block for mover in self.movers for block in mover.start(copy)])

    def load_adapter(self, adapter: AdapterRef, slot: int | None) -> Future[None]:
        assert self.adapters is not None
        return self.adapters.load(adapter, slot)

    def offer_adapter(self, adapter: AdapterRef, arrays: AdapterArrays) -> None:
        assert self.adapters is not None
        self.adapters.reader.offer(adapter, arrays)

    def trim_adapters(self, awaited: Container[AdapterRef]) -> None:
        assert self.adapters is not None
        self.adapters.trim(awaited)

    def forget_adapter(self, adapter: AdapterRef) -> None:
        if self.adapters is not None:
            self.adapters.forget(adapter)

    def prepare_update(self, arrays: Mapping[str, Any] | Path) -> Callable[[], None]:
        return partial(self._update, self._check_update(arrays))

    def check_sleep(self, keep_weights: bool, host_bytes: int | None) -> None:
        """Refuse a sleep whose weights would not fit in this host's memory."""
        keeping = self._keeping_weights(keep_weights)
        needed = sum(stage.device_memory().bytes_to_offload for stage in keeping)
        free, whose = allocator.measure_host().free, ""
        if host_bytes is not None:
            free, whose = min(free, host_bytes), " for each replica"
        if needed and needed > free:
            raise RequestError(
                f"The weights need {needed / 2**30:.1f} GiB of host memory, and {free / 2**30:.1f} "
                f"GiB are free{whose}. Free some{', or use sleep(level=2)' * keep_weights}."
            )

    def sleep(self, *, keep_weights: bool, host_bytes: int | None = None) -> None:
        self.check_sleep(keep_weights, host_bytes)
        keeping = self._keeping_weights(keep_weights)
        if self._attention:
            self._attention.forget()
        for mover in self.movers:
            mover.free_buffers()
        for stage in self.stages + self._draft_stages:
            stage.device_memory().sleep(keep_weights=stage in keeping)

    def wake_up(self, tags: Collection[str]) -> None:
        for stage in self.stages + self._draft_stages:
            stage.device_memory().wake_up(tags)
        with allocator.explain_exhaustion(RequestError, _NO_BUFFERS):
            for mover in self.movers if KV_CACHE in tags else ():
                mover.allocate_buffers()

    def why_not_ready(self) -> str | None:
        stages = self.stages + self._draft_stages
        otherwise = None if all(mover.has_buffers for mover in self.movers) else _NO_BUFFERS
        return next(filter(None, (stage.why_not_ready() for stage in stages)), otherwise)

    def close(self) -> None:
        if self.adapters is not None:
            self.adapters.close()
            self.adapters = None
        if self._attention:
            self._attention.forget()
        for part in self.parts:
            part.close()

    def _keeping_weights(self, keep_weights: bool) -> list[Stage]:
        # No update would bring a draft model's weights back.
        return self.stages * keep_weights + self._draft_stages

    def _read(self, head: ReadResult, placed: batching.Placed, routes: list[Any]) -> StepResult:
        with allocator.explain_exhaustion(EngineError):
            result = head()
            if self.capacity.routes and routes:
                by_stage = [*zip((stage.layout for stage in self.stages), routes, strict=True)]
                result.routes = routed_experts.read(placed, by_stage, self.capacity.routes)
            return result

    def _update(self, update: Update) -> None:
        if self.adapters is not None and update.alters_tables:
            self.adapters.reader.distrust_tables()
        # No stage resumes before all have the update, or a failure would leave old beside new.
        with ExitStack() as afterwards:
            for stage in self.stages:
                afterwards.callback(stage.device_memory().resume)
                stage.device_memory().update(update)

    def _forward(
        self, plan: StepPlan, kind: str = "forward"
    ) -> tuple[batching.Placed, list[list[jax.Array]]]:
        """Dispatch the plan's forward pass. Returns the batch and each stage's program's result."""
        self._hand_over_tail(plan.copy_is_gone)
        for admission in plan.admissions:
            self._admit(admission)
        if (first := self.stages[0]).layout.is_first:
            for call in first.programs.encodings(plan.tiles):
                first.run(*call)
        chunks = self._proposer.fill(plan) if self._proposer else plan.chunks
        attention, results = self._attention, []
        placed = attention.place(chunks) if attention else batching.place(chunks)
        if placed.chunks:  # or the step only draws samples that were deferred
            bucket = bucket_for(placed.num_rows, self._token_buckets)
            adapters, record = self._slots.adapters, first.programs.token_record
            tokens = batching.token_metadata(placed, adapters, self.capacity, record, bucket)
            if self._tiles:
                self._tiles.fill(placed, tokens)
            if first.layout.model.is_encoder:
                tokens["token_type"] = self._slots.token_types(tokens)
            if plan.states:
                tokens["recurrence"] = batching.recurrence(placed, plan.states, bucket)
            adapted = (tokens["adapter"] != NO_ADAPTER).any()
            name = first.programs.body(kind, bucket, adapted)
            if attention:
                attention.plan(placed, tokens)
            drafter = self._drafter
            words = (
                drafter.before_forward(plan, placed, tokens) if drafter else metadata.pack(tokens)
            )
            for part in self.route:
                if isinstance(part, Stage):
                    planned = attention if part.programs.schedules else None
                    schedules = [planned.words_for(part)] if planned else []
                    results.append(part.run(name, words, *schedules))
                else:
                    part.run(f"handover_{bucket}")
            if (last := self.stages[-1]).programs.needs_finish(kind, bucket):
                rows = batching.finish_metadata(placed, tokens)
                for block in metadata.in_blocks(rows, FINISHED_ROWS):
                    last.run(
                        last.programs.body("finish", len(block), adapted), metadata.pack(block)
                    )
        for admission in plan.admissions:  # only now, as the forward pass need not wait for it
            self._slots.set_sampler(admission.slot, admission.request.sampler)
        return placed, results

    def _hand_over_tail(self, copy_is_gone: bool) -> None:
        for stage in self.stages:  # in which a sleep or an update may have brought the copy back
            stage.hand_over_tail(copy_is_gone)
        programs = self.stages[0].programs
        self._token_buckets = programs.plain_buckets if copy_is_gone else programs.token_buckets

    def _admit(self, admission: Admission) -> None:
        self._slots.admit(admission)
        if self._tiles:
            self._tiles.admit(admission.slot, admission.request.tiles)
        if self._attention:
            self._attention.admit(admission)
        if self._drafter:
            self._drafter.admit(admission)
        if cached := admission.cached_pages:
            pages = np.zeros_like(self.stages[0].programs["set_pages"].idle_inputs[1])
            # Attention may read, and then masks, pages that it cannot see. They must be in range.
            rows = np.maximum(cached, 0).reshape(-1, len(pages))
            pages[:, : len(rows)] = rows.T
            for stage in self.stages + (self._draft_stages if self._drafter else []):
                stage.run("set_pages", np.array(admission.slot, np.int32), pages)
        self._head.admit(admission)
        if self.adapters is not None and admission.request.adapter:
            self.adapters.touch(admission.request.adapter)
