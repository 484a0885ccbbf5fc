"""Attention's schedules for a model on GPUs: one for each window and shape of heads."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.config.latent import LatentAttention
from jaxllm.config.layers import Attention
from jaxllm.layers.attention import head_axes
from jaxllm.layers.kv_cache import page_shapes
from jaxllm.layers.latent_attention import latent_shape
from jaxllm.parallel import mesh
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import Capacity
from pallas_kernels.attention import schedule_format
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import Schedule, ScheduleFormat
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.latent import LatentShape
from pallas_kernels.latent.schedule import LatentFormat, latent_format, plan_latent


class _Kind(NamedTuple):
    """What layers must have in common to follow one schedule."""

    sight: Sight
    heads: Heads | LatentShape
    page_size: int


class Schedules:
    """Plans attention for each kind of layer. All stages of a pipeline use the same plan.

    Under attention data parallelism, `formats` and `plan` are for one rank's part of a bucket.
    """

    def __init__(
        self, layout: Layout, capacity: Capacity, max_model_len: int, buckets: list[int]
    ) -> None:
        assert layout.gpu is not None
        self._ranks, capacity = capacity.ranks, capacity.of_one_rank
        kinds = _kinds(layout, capacity, max_model_len)
        self._kinds = list(dict.fromkeys(kinds.values()))
        self.index_of_layer = {layer: self._kinds.index(kind) for layer, kind in kinds.items()}
        self.formats: dict[int, list[ScheduleFormat]] = {  # by bucket, then by kind
            tokens: [
                _format(layout, kind, tokens, capacity.max_num_seqs, max_model_len)
                for kind in self._kinds
            ]
            for tokens in (bucket // self._ranks for bucket in buckets)
        }
        # By bucket: a plan of decodes holds until one of them passes a multiple of so many keys.
        self.keys_in_a_tile = {
            tokens: min(form.tiling.tiles[0].keys for form in formats)
            for tokens, formats in self.formats.items()
        }

    def plan(self, bucket: int, runs: Runs, lookahead: int = 0) -> np.ndarray:
        """Return a step's schedules as int32 [kinds, most words], for `by_layer`.

        `lookahead` is the most by which a horizon passes its token in this step.
        """
        formats = self.formats[bucket]
        words = np.zeros((len(formats), max(form.words for form in formats)), np.int32)
        for row, form, kind in zip(words, formats, self._kinds, strict=True):
            sight = kind.sight._replace(lookahead=min(lookahead, kind.sight.lookahead))
            if isinstance(form, LatentFormat):
                row[: form.words] = plan_latent(form, runs)
            else:
                row[: form.words] = plan_attention(form, runs, sight)
        return words

    def idle(self, bucket: int) -> np.ndarray:
        """Return the schedules of a step that is all padding."""
        own = self.plan(bucket // self._ranks, Runs(*np.zeros((3, 0), np.int32)))
        return np.tile(own, (self._ranks, 1))

    def by_layer(self, bucket: int, words: jax.Array) -> dict[int, Schedule]:
        """Unpack the schedules on the device, and return each layer's."""
        # These are copies. An input moves in every step, and XLA would then rewrite each node of
        # the CUDA graph that reads it.
        words = mesh.own_rows(words, self._ranks) if self._ranks > 1 else words
        rows = zip(words, self.formats[bucket // self._ranks], strict=True)
        each = [Schedule.of(row[: form.words], form) for row, form in rows]
        return {layer: each[index] for layer, index in self.index_of_layer.items()}


def heads_of(layout: Layout, spec: Attention) -> Heads:
    """Return a layer's attention heads on one device."""
    queries, keys = map(layout.local_size, head_axes(spec))
    dim, itemsize = spec.head_dim, layout.dtype.itemsize
    return Heads(keys // dim, queries // keys, dim, itemsize, layout.model.fp8_cache)


def _format(
    layout: Layout, kind: _Kind, tokens: int, sequences: int, length: int
) -> ScheduleFormat:
    assert layout.gpu is not None
    limits: dict[str, Any] = {"max_sequences": sequences, "max_length": length}
    limits["invariant"] = layout.batch_invariant
    if isinstance(kind.heads, Heads):
        return schedule_format(tokens, kind.heads, layout.gpu, page_size=kind.page_size, **limits)
    itemsize, fp8 = layout.dtype.itemsize, layout.model.fp8_cache
    return latent_format(tokens, kind.heads, layout.gpu, itemsize=itemsize, fp8=fp8, **limits)


def _kinds(layout: Layout, capacity: Capacity, max_model_len: int) -> dict[int, _Kind]:
    """Return the kind of each layer that attends."""
    model, vision, kinds = layout.model, layout.model.vision, {}
    for index, shape in page_shapes(layout).items():
        spec, window = model.layers[index].mixer, model.layers[index].window
        if isinstance(spec, LatentAttention):
            kinds[index] = _Kind(Sight(), latent_shape(layout, spec), capacity.page_size)
            continue
        assert isinstance(spec, Attention)
        sees_ahead = vision and vision.sees_ahead(is_local=bool(window))
        lookahead = vision.max_tile_tokens - 1 if vision and sees_ahead else 0
        is_local = window and window.size < max_model_len
        sight = Sight(*window, lookahead) if window and is_local else Sight(lookahead=lookahead)
        kinds[index] = _Kind(sight, heads_of(layout, spec), capacity.page_size // shape.entries)
    return kinds
