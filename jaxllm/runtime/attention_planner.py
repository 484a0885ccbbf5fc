"""The host's side of attention on a GPU: orders a step's chunks, and plans its schedules."""

import jax
import numpy as np

from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.runtime.step.shared_prefixes import SharedPrefixes
from jaxllm.types.step import Admission, Capacity, Chunk
from pallas_kernels.attention.planner import Runs


class AttentionPlanner:
    """Plans each step's attention. Decodes reuse a plan until one enters a new tile of keys."""

    def __init__(self, schedules: Schedules, capacity: Capacity) -> None:
        self._schedules, self._prefixes = schedules, SharedPrefixes(capacity)
        self._may_share, self._may_have_slack = False, capacity.drafts_on_devices
        self._planned_for: tuple[int, bytes, bytes] | None = None
        self.words = np.zeros(0, np.int32)
        self._on_devices: dict[Stage, jax.Array] = {}

    def admit(self, admission: Admission) -> None:
        self._prefixes.admit(admission)
        self._planned_for = None

    def place(self, chunks: list[Chunk]) -> batching.Placed:
        self._may_share = self._prefixes.may_share(chunks)
        return batching.place(chunks, self._prefixes.sort_key if self._may_share else None)

    def plan(self, placed: batching.Placed, tokens: np.ndarray) -> None:
        """Plan the schedules for the chunks that were last placed, whose metadata is `tokens`."""
        count, bucket = len(placed.chunks), len(tokens)
        slack = None
        if self._may_have_slack and any(each := [chunk.slack for chunk in placed.chunks]):
            slack = np.array(each, np.int32)
        if placed.num_decodes == count and slack is None:
            slots, starts = tokens["slot"][:count], tokens["position"][:count]
            tiles = starts // self._schedules.keys_in_a_tile[bucket]
            if (key := (bucket, slots.tobytes(), tiles.tobytes())) == self._planned_for:
                return
            self._planned_for, counts = key, np.ones(count, np.int32)
        else:
            self._planned_for, counts = None, np.diff(placed.ends, prepend=0).astype(np.int32)
            firsts = tokens[placed.ends - counts]
            slots, starts = firsts["slot"], firsts["position"]
        common = None
        if self._may_share:
            common = np.minimum(self._prefixes.common_tokens(slots.tolist()), starts)
            common[1:] = np.minimum(common[1:], starts[:-1])
        lookahead = 0
        if "horizon" in (tokens.dtype.names or ()):
            lookahead = int((tokens["horizon"] - tokens["position"]).max())
        runs = Runs(slots, starts, counts, common, slack)
        self.words = self._schedules.plan(bucket, runs, lookahead)
        self._on_devices.clear()
        for chunk in placed.chunks[placed.num_decodes :]:
            self._prefixes.record(chunk)

    def words_for(self, stage: Stage) -> jax.Array:
        """Return the current schedules on a stage's devices, uploading them if they are new."""
        if stage not in self._on_devices:
            self._on_devices[stage] = stage.put(self.words)
        return self._on_devices[stage]

    def forget(self) -> None:
        """Drop the current schedules, and free their device memory."""
        self._planned_for = None
        self._on_devices.clear()
