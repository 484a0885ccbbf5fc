"""The host's side of attention data parallelism: gives each rank an equal part of a step's rows."""

import jax
import numpy as np

from jaxllm.runtime.attention_planner import AttentionPlanner
from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching
from jaxllm.types.step import Admission, Chunk


class RankPlanner:
    """Takes the place of `AttentionPlanner`, and on GPUs has one for each rank."""

    def __init__(self, programs: Programs) -> None:
        capacity, schedules = programs.capacity, programs.schedules
        self._count, self._slots_each = capacity.ranks, capacity.of_one_rank.max_num_seqs
        self._buckets = [bucket // self._count for bucket in programs.token_buckets]
        self._planners = [
            AttentionPlanner(schedules, capacity) for _ in range(self._count) if schedules
        ]
        self._uploaded: list[np.ndarray] = []
        self._on_devices: dict[Stage, jax.Array] = {}

    def admit(self, admission: Admission) -> None:
        if self._planners:
            self._planners[admission.slot // self._slots_each].admit(admission)

    def place(self, chunks: list[Chunk]) -> batching.Placed:
        """Order each rank's chunks, and pad them all to the bucket of the fullest."""
        by_rank: list[list[Chunk]] = [[] for _ in range(self._count)]
        for chunk in chunks:
            by_rank[chunk.slot // self._slots_each].append(chunk)
        places = [planner.place for planner in self._planners] or [batching.place] * self._count
        parts = tuple(place(own) for place, own in zip(places, by_rank, strict=True))
        bucket = bucket_for(max(part.num_rows for part in parts), self._buckets)
        ends = [rank * bucket + end for rank, part in enumerate(parts) for end in part.ends]
        return batching.Placed([chunk for part in parts for chunk in part.chunks], ends, 0, parts)

    def plan(self, placed: batching.Placed, tokens: np.ndarray) -> None:
        each = zip(self._planners, placed.by_rank, np.split(tokens, self._count), strict=False)
        for planner, part, own in each:
            planner.plan(part, own)

    def words_for(self, stage: Stage) -> jax.Array:
        """Return all ranks' schedules on a stage's devices, uploading them if any is new."""
        words = [planner.words for planner in self._planners]
        if [*map(id, words)] != [*map(id, self._uploaded)]:
            self._uploaded = words
            self._on_devices.clear()
        if stage not in self._on_devices:
            self._on_devices[stage] = stage.put(np.concatenate(words))
        return self._on_devices[stage]

    def forget(self) -> None:
        for planner in self._planners:
            planner.forget()
        self._on_devices.clear()


def create_planner(programs: Programs) -> AttentionPlanner | RankPlanner | None:
    """Return what lays out a step's tokens for attention, or None if any order will do."""
    if programs.capacity.ranks > 1:
        return RankPlanner(programs)
    return AttentionPlanner(programs.schedules, programs.capacity) if programs.schedules else None
