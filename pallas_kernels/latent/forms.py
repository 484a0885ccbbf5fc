"""Latent attention on a GPU: each token takes the form that the step's schedule gives it."""

import jax
import jax.numpy as jnp

from pallas_kernels.attention import RaggedBatch, paged_attention
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.latent.absorbed import attend_to_latents
from pallas_kernels.latent.projections import Projections
from pallas_kernels.latent.reference import dequantized, in_stored_order, rotate
from pallas_kernels.latent.schedule import EXPANDED_PAGE, LatentFormat
from pallas_kernels.lora_pool.adapters import Adapters
from pallas_kernels.matrix import Matrix
from pallas_kernels.mixed_input import GroupQuantized
from pallas_kernels.mixed_input.widened import widen_weight


def latent_attention(
    queries: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    batch: RaggedBatch,
    weight: Matrix,
    cache_scales: jax.Array | None,
    adapters: Adapters | None,
    chosen: jax.Array | None,
    scale: float,
) -> jax.Array:
    assert batch.schedule is not None
    words, form, dtype = batch.schedule.words, batch.schedule.format, queries.dtype
    assert isinstance(form, LatentFormat)
    if isinstance(weight, GroupQuantized):
        weight = in_stored_order(widen_weight(weight, queries, form.gpu), weight.order)
    elif form.expanded:  # once, and not for each page
        weight = dequantized(weight).astype(dtype)
    projections = Projections(weight, adapters, words, form)
    absorbed = projections.absorb(queries, cos_sin)
    latents = attend_to_latents(absorbed, cache, batch, cache_scales, chosen, form, scale, dtype)
    values = projections.project(latents)
    if form.expanded is None:
        return values

    shape, count, rows = form.shape, words[0], jnp.arange(len(queries))
    plain, turning = jnp.split(queries, [shape.key_dim], axis=2)
    turned = rotate(turning, cos_sin, shape.interleaved).astype(dtype)
    padding = jnp.zeros_like(plain, shape=(*plain.shape[:2], shape.expanded_dim - queries.shape[2]))
    queries = jnp.concatenate([plain, turned, padding], axis=2)
    # The expanded tokens move to the front, and back. Those that wrap around count as padding.
    pages = projections.expand(cache, batch, cache_scales)
    own = _expanded_batch(words, form)
    others = paged_attention(
        queries[(rows + count) % len(rows)], pages, own, gpu=form.gpu, scale=scale
    )
    others = others[rows - count, :, : shape.value_dim]
    return jnp.where((rows < count)[:, None, None], values, others)


def _expanded_batch(words: jax.Array, form: LatentFormat) -> RaggedBatch:
    assert form.expanded is not None
    section = {name: words[where] for name, where in form.sections.items()}
    pages = jnp.arange(-(-form.max_length // EXPANDED_PAGE), dtype=jnp.int32)
    table = jnp.minimum(section["first_pages"][:, None] + pages, form.expanded_pages - 1)
    schedule = Schedule.of(section["schedule"], form.expanded)
    return RaggedBatch(section["slots"], section["positions"], table, schedule)
