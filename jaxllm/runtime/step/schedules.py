"""Attention's schedules for a model on GPUs: one for each window that its layers have."""

import jax
import numpy as np

from jaxllm.config.layers import Attention
from jaxllm.layers.attention import head_axes
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import Capacity
from pallas_kernels.attention import schedule_format
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import Schedule, ScheduleFormat
from pallas_kernels.attention.tiles import Heads


class Schedules:
    """Plans attention for each window. All stages of a pipeline use the same plan of a step."""

    def __init__(
        self, layout: Layout, capacity: Capacity, max_model_len: int, buckets: list[int]
    ) -> None:
        assert layout.gpu is not None
        model, vision = layout.model, layout.model.vision
        lookahead = vision.tokens_per_tile - 1 if vision and vision.bidirectional else 0
        sights = [
            Sight(*layer.window, lookahead)
            if layer.window and layer.window.size < max_model_len
            else Sight(lookahead=lookahead)
            for layer in model.layers
        ]
        self._sights = list(dict.fromkeys(sights))
        self.index_of_layer = [*map(self._sights.index, sights)]
        self.formats: dict[int, ScheduleFormat] = {
            tokens: schedule_format(
                *(tokens, heads_of(layout), layout.gpu),
                max_length=max_model_len,
                page_size=capacity.page_size,
                invariant=layout.batch_invariant,
                max_sequences=capacity.max_num_seqs,
            )
            for tokens in buckets
        }

    def plan(self, bucket: int, runs: Runs) -> np.ndarray:
        """Return a step's schedules as int32 [windows, words], for `by_layer`."""
        return np.stack([plan_attention(self.formats[bucket], runs, each) for each in self._sights])

    def idle(self, bucket: int) -> np.ndarray:
        """Return the schedules of a step that is all padding."""
        return self.plan(bucket, Runs(*np.zeros((3, 0), np.int32)))

    def by_layer(self, bucket: int, words: jax.Array) -> list[Schedule]:
        """Unpack the schedules on the device, and return each layer's."""
        # These are copies. An input moves in every step, and XLA would then rewrite each node of
        # the CUDA graph that reads it.
        each = [Schedule.of(row, self.formats[bucket]) for row in words]
        return [each[index] for index in self.index_of_layer]


def heads_of(layout: Layout) -> Heads:
    """Return the attention heads on one device, which must be the same in all layers."""
    [(queries, keys)] = {head_axes(spec) for spec in layout.model.specs(Attention)}
    assert keys.unit is not None
    kv_heads = layout.local_size(keys) // keys.unit
    group = layout.local_size(queries) // layout.local_size(keys)
    return Heads(kv_heads, group, keys.unit, layout.dtype.itemsize, layout.model.fp8_cache)
