"""The latents' norms, RoPE and the cache write in one kernel: a program takes one token."""

from typing import Any

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.latent.shape import LatentShape
from pallas_kernels.rope_cache.triton import FLOAT16_MAX, FP8_NAN
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import narrow


@triton.jit
def turning(cos_sin, columns, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Returns each column's partner, its own factor and the partner's. The first ROTARY turn."""
    HALF: tl.constexpr = ROTARY // 2
    if INTERLEAVED:
        pairs, is_second = columns // 2, columns % 2 == 1
        partners = columns ^ 1
    else:
        pairs, is_second = columns % HALF, columns >= HALF
        partners = tl.where(is_second, pairs, pairs + HALF)
    turns = columns < ROTARY
    cos, sin = tl.load(cos_sin + pairs, turns, 1.0), tl.load(cos_sin + HALF + pairs, turns, 0.0)
    return tl.where(turns, partners, columns), cos, tl.where(is_second, sin, -sin)


@triton.jit
def store_query(pointers, x, mask, model_type: tl.constexpr):
    """Stores queries. They saturate if they are narrowed to float16, to meet an FP8 cache."""
    if pointers.dtype.element_ty != model_type:
        x = tl.clamp(x, -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL)
    tl.store(pointers, x, mask)


@triton.jit
def _normalized(x, weight, WIDTH: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    y = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
    scales = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    return y * tl.rsqrt(tl.sum(y * y) / WIDTH + EPS) * scales, columns


@triton.jit
def store_latent(
    compressed,
    cos_sin,
    slot_mapping,
    norm,
    query_norm,
    cache_scales,
    cache,
    normed,
    SHAPE: tl.constexpr,
    QUERY_RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    NATIVE: tl.constexpr,
):
    RANK: tl.constexpr = SHAPE.rank
    ROTARY: tl.constexpr = SHAPE.rotary
    token = tl.program_id(0).to(tl.int64)
    source = compressed + token * (QUERY_RANK + RANK + ROTARY)
    if tl.program_id(1) == 0:
        slot, dims = tl.load(slot_mapping + token), tl.arange(0, triton.next_power_of_2(ROTARY))
        partners, cos, sin = turning(cos_sin + token * ROTARY, dims, ROTARY, SHAPE.interleaved)
        own = source + QUERY_RANK + RANK
        key = tl.load(own + dims, dims < ROTARY, 0.0) * cos
        key += tl.load(own + partners, dims < ROTARY, 0.0) * sin
        latent, ranks = _normalized(
            source + QUERY_RANK, norm, RANK, EPS, triton.next_power_of_2(RANK)
        )
        poison = tl.sum(latent * 0.0) + tl.sum(key * 0.0)  # zero, or NaN
        latent, key = tl.where(poison == 0.0, latent, 0.0), key + poison
        entry = cache + slot.to(tl.int64) * WIDTH
        if cache_scales is not None:
            scale = tl.load(cache_scales)
            latent = narrow(latent / scale, NATIVE)
            key = tl.where(poison == 0.0, narrow(key / scale, NATIVE), FP8_NAN)
        tl.store(entry + ranks, latent, (ranks < RANK) & (slot >= 0))
        tl.store(entry + RANK + dims, key, (dims < ROTARY) & (slot >= 0))
    elif query_norm is not None:
        query, columns = _normalized(
            source, query_norm, QUERY_RANK, EPS, triton.next_power_of_2(QUERY_RANK)
        )
        tl.store(normed + token * QUERY_RANK + columns, query, columns < QUERY_RANK)


def cache_latents(
    compressed: jax.Array,
    cos_sin: jax.Array,
    cache: jax.Array,
    slot_mapping: jax.Array,
    norm: jax.Array,
    query_norm: jax.Array | None,
    cache_scales: jax.Array | None,
    shape: LatentShape,
    eps: float,
    gpu: Gpu,
) -> tuple[jax.Array | None, jax.Array]:
    tokens, query_rank = len(compressed), 0 if query_norm is None else len(query_norm)
    outputs = [jax.ShapeDtypeStruct((tokens, query_rank), compressed.dtype)] * bool(query_rank)
    absent: dict[str, Any] = {} if query_rank else {"normed": None}
    *normed, cache = triton_launch.launch(
        store_latent,
        *(compressed, cos_sin, slot_mapping, norm, query_norm, cache_scales),
        updates=[cache],
        outputs=outputs,
        grid=(tokens, 1 + bool(query_rank)),
        gpu=gpu,
        num_warps=2,
        SHAPE=shape,
        QUERY_RANK=query_rank,
        WIDTH=cache.shape[4],
        EPS=eps,
        NATIVE=gpu.has_fp8,
        **absent,
    )
    return normed[0] if normed else None, cache
