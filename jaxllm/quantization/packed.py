"""Packed weights: a second, lossless device layout of dense bfloat16 matrices, for small steps.

A packed copy is made on the devices from the dense weight, and is never stored or updated.
"""

from functools import lru_cache
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxllm.config.names import TOWER
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import SlicedWeight, named_weights
from jaxllm.quantization.formats.dense import DENSE
from jaxllm.quantization.registry import format_of
from pallas_kernels.packed import Packed, pack, words_for


def abstract_packed(model: Any, layout: Layout) -> dict[int, Packed]:
    """Return the abstract packed copies, by their weights' indices among the model's leaves.

    Experts are read by another kernel, and a router is too small to gain.
    """
    found, place = {}, 0
    is_tied = layout.is_last and layout.model.tie_word_embeddings
    heads = ["lm_head.weight", *["model.embed_tokens.weight"] * is_tied]
    for weight, names in named_weights(model):
        name, axes, value = names[0], weight.sources[0].axes, weight.get_value()
        is_looked_up = Axis.VOCAB in axes and name not in heads
        unread = name.startswith(TOWER) or is_looked_up
        unread |= isinstance(weight, SlicedWeight)
        is_matrix = len(axes) == 2 and format_of(weight, names, layout) is DENSE
        if is_matrix and value.dtype == jnp.bfloat16 and not unread and Axis.ROUTES not in axes:
            out, inputs = value.sharding.shard_shape(value.shape)
            # Each device packs its own shard, so the rows' scales differ even if rows do not.
            words: Any = layout.array((words_for(out, inputs),), jnp.int16, split=0)
            found[place] = Packed(words, inputs)
        place += len(jax.tree.leaves(value))
    return found


def packed_copy(weight: jax.Array, abstract: jax.ShapeDtypeStruct, like: Packed) -> Packed:
    return compile_packing(abstract, like)(weight)


@lru_cache(256)
def compile_packing(weight: jax.ShapeDtypeStruct, like: Packed) -> jax.stages.Compiled:
    """Return the program that packs any weight of this shape and sharding."""
    before, after = (cast(NamedSharding, each.sharding) for each in (weight, like.words))
    sharded = jax.shard_map(pack, mesh=before.mesh, in_specs=before.spec, out_specs=after.spec)
    return jax.jit(sharded).lower(weight).compile()
