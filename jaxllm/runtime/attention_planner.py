"""The host's side of attention on a GPU: orders a step's chunks, and plans its schedules."""

from functools import lru_cache, partial

import jax
import numpy as np

from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.runtime.step.shared_prefixes import SharedPrefixes
from jaxllm.types.step import Admission, Capacity, Chunk
from pallas_kernels.attention.planner import Runs

# When a short prompt runs alone, the GPU waits for its plan. So those of recent lengths are kept.
SHORT_STEP_TOKENS, REMEMBERED_PLANS = 512, 256

type _Decodes = tuple[int, bytes, bytes]  # a bucket, and its decodes' slots and tiles of keys


class AttentionPlanner:
    """Plans each step's attention. Decodes reuse a plan until one enters a new tile of keys."""

    def __init__(self, schedules: Schedules, capacity: Capacity) -> None:
        self._schedules, self._prefixes = schedules, SharedPrefixes(capacity)
        self._may_share, self._may_have_slack = False, capacity.drafts_on_devices
        self._planned_for: _Decodes | None = None
        self._plan_alone = lru_cache(REMEMBERED_PLANS)(partial(_plan_alone, schedules))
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
            if (key := (bucket, slots.tobytes(), tiles.tobytes())) != self._planned_for:
                self._use(self._plan(Runs(slots, starts, np.ones(count, np.int32)), tokens), key)
            return
        each_run = [(chunk.slot, chunk.start, len(chunk.token_ids)) for chunk in placed.chunks]
        if count == 1 and slack is None and bucket <= SHORT_STEP_TOKENS:
            self._use(self._plan_alone(bucket, each_run[0], _lookahead(tokens)))
        else:
            slots, starts, counts = np.array(each_run, np.int32).T
            self._use(self._plan(Runs(slots, starts, counts, slack=slack), tokens))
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

    def _plan(self, runs: Runs, tokens: np.ndarray) -> np.ndarray:
        if self._may_share:
            common = np.minimum(self._prefixes.common_tokens(runs.slots.tolist()), runs.starts)
            common[1:] = np.minimum(common[1:], runs.starts[:-1])
            runs = runs._replace(common=common)
        return self._schedules.plan(len(tokens), runs, _lookahead(tokens))

    def _use(self, words: np.ndarray, planned_for: _Decodes | None = None) -> None:
        self.words, self._planned_for = words, planned_for
        self._on_devices.clear()


def _plan_alone(
    schedules: Schedules, bucket: int, run: tuple[int, int, int], lookahead: int
) -> np.ndarray:
    """Plan a step of one chunk, from its slot, start and length."""
    return schedules.plan(bucket, Runs(*np.array(run, np.int32)[:, None]), lookahead)


def _lookahead(tokens: np.ndarray) -> int:
    if "horizon" not in (tokens.dtype.names or ()):
        return 0
    return int((tokens["horizon"] - tokens["position"]).max())
