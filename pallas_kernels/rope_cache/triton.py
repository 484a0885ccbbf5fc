"""RoPE and the cache write in one kernel: a program takes one head of a few tokens."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.rope_cache.reference import Parts
from pallas_kernels.target import Gpu
from pallas_kernels.triton_fp8 import narrow

MAX_TOKEN_BLOCK = 16
FP8_NAN, FLOAT16_MAX = tl.constexpr(0x7F), tl.constexpr(65504.0)


@triton.jit
def _load_pairs(
    head, live, pairs, HALF: tl.constexpr, TURNING: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Returns the first and the second element of each pair. `head` points to each row's start.

    Of a head's HALF pairs, the first TURNING turn.
    """
    if INTERLEAVED:
        dims = tl.arange(0, 2 * pairs.shape[1])[None, :]
        both = tl.load(head + dims, live & (dims < 2 * HALF), 0.0).to(tl.float32)
        return tl.split(both.reshape(both.shape[0], pairs.shape[1], 2))
    else:
        a = tl.load(head + pairs, live & (pairs < TURNING), 0.0)
        b = tl.load(head + pairs + TURNING, live & (pairs < TURNING), 0.0)
        if TURNING < HALF:
            still = live & (pairs >= TURNING) & (pairs < HALF)
            a = tl.load(head + pairs + TURNING, still, a)
            b = tl.load(head + pairs + HALF, still, b)
        return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _inverse_rms(a, b, HALF: tl.constexpr, EPS: tl.constexpr):
    return tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / (2 * HALF) + EPS)


@triton.jit
def _rotate(
    head,
    cos_sin,
    norm,
    tokens,
    live,
    pairs,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    UNIT_NORM: tl.constexpr,
    EPS: tl.constexpr,
):
    a, b = _load_pairs(head, live, pairs, HALF, TURNING, INTERLEAVED)
    if cos_sin is not None:
        cos, sin = _load_pairs(cos_sin + tokens * 2 * TURNING, live, pairs, TURNING, TURNING, False)
        if TURNING < HALF:
            cos = tl.where(pairs < TURNING, cos, 1.0)
    if norm is not None:
        scale = _inverse_rms(a, b, HALF, EPS)
        a_weight, b_weight = _load_pairs(norm, True, pairs, HALF, TURNING, INTERLEAVED)
        a, b = a * (scale * a_weight), b * (scale * b_weight)
    if cos_sin is not None:
        a, b = a * cos - b * sin, b * cos + a * sin
    if UNIT_NORM:
        scale = _inverse_rms(a, b, HALF, EPS)
        a, b = a * scale, b * scale
    return a, b


@triton.jit
def rope_cache(
    qkv,
    cos_sin,
    slot_mapping,
    query_norm,
    key_norm,
    positions,
    cache_scales,
    num_tokens,
    cache,
    queries,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    DIM: tl.constexpr,
    TURNING: tl.constexpr,
    PAGE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    UNIT_NORM: tl.constexpr,
    EPS: tl.constexpr,
    GAIN: tl.constexpr,
    PERIOD: tl.constexpr,
    NATIVE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
):
    HALF: tl.constexpr = DIM // 2
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    block = tl.program_id(0) // (HEADS + KV_HEADS)
    tokens = block * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)[:, None]
    pairs = tl.arange(0, PAIR_BLOCK)[None, :]
    live = tokens < num_tokens
    mask = live & (pairs < HALF)
    source = qkv + (tokens.to(tl.int64) * (HEADS + KV_HEADS + VALUE_HEADS) + head) * DIM

    if head < HEADS:
        if GAIN is not None:
            periods = (tl.load(positions + tokens, live, 0) + 1) // PERIOD
        a, b = _rotate(
            source,
            cos_sin,
            query_norm,
            tokens,
            live,
            pairs,
            HALF,
            TURNING,
            INTERLEAVED,
            UNIT_NORM,
            EPS,
        )
        if GAIN is not None:
            temperature = 1.0 + GAIN * tl.log(1.0 + periods)
            a, b = a * temperature, b * temperature
        if queries.dtype != qkv.dtype:
            a = tl.clamp(a, -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL)
            b = tl.clamp(b, -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL)
        query = queries + (tokens.to(tl.int64) * HEADS + head) * DIM + pairs
        tl.store(query, a, mask)
        tl.store(query + HALF, b, mask)
    else:
        slot = tl.load(slot_mapping + tokens, live, -1)
        v1, v2 = _load_pairs(source + VALUE_HEADS * DIM, live, pairs, HALF, HALF, False)
        if VALUE_NORM:
            inverse = _inverse_rms(v1, v2, HALF, EPS)
            v1, v2 = v1 * inverse, v2 * inverse
        if cache_scales is not None:
            key_scale, value_scale = tl.load(cache_scales), tl.load(cache_scales + 1)
        k1, k2 = _rotate(
            source,
            cos_sin,
            key_norm,
            tokens,
            live,
            pairs,
            HALF,
            TURNING,
            INTERLEAVED,
            UNIT_NORM,
            EPS,
        )
        if cache_scales is None:
            poison = tl.sum(v1 * 0.0 + v2 * 0.0, axis=1, keep_dims=True)  # zero, or NaN
            k1, k2 = k1 + poison, k2 + poison
        else:
            poison = tl.sum(k1 * 0.0 + k2 * 0.0 + v1 * 0.0 + v2 * 0.0, axis=1, keep_dims=True)
            k1 = tl.where(poison == 0.0, narrow(k1 / key_scale, NATIVE), FP8_NAN)
            k2 = tl.where(poison == 0.0, narrow(k2 / key_scale, NATIVE), FP8_NAN)
            v1, v2 = narrow(v1 / value_scale, NATIVE), narrow(v2 / value_scale, NATIVE)
        page = (slot // PAGE).to(tl.int64) * KV_HEADS + (head - HEADS)
        key = cache + (page * 2 * PAGE + slot % PAGE) * DIM + pairs
        stored = mask & (slot >= 0)
        tl.store(key, k1, stored)
        tl.store(key + HALF, k2, stored)
        tl.store(key + PAGE * DIM, tl.where(poison == 0.0, v1, 0), stored)
        tl.store(key + PAGE * DIM + HALF, tl.where(poison == 0.0, v2, 0), stored)


def rotate_and_cache(
    qkv: jax.Array,
    cos_sin: jax.Array | None,
    cache: jax.Array,
    slot_mapping: jax.Array,
    query_norm: jax.Array | None,
    key_norm: jax.Array | None,
    positions: jax.Array | None,
    cache_scales: jax.Array | None,
    interleaved: bool,
    unit_norm: bool,
    eps: float,
    temperature: tuple[float, int] | None,
    parts: Parts,
    value_norm: bool,
    gpu: Gpu,
) -> tuple[jax.Array, jax.Array]:
    tokens, all_heads, dim = qkv.shape
    _, kv_heads, _, page_size, _ = cache.shape
    kv_heads, value_heads = (kv_heads * (part in parts) for part in "kv")
    heads = all_heads - kv_heads - value_heads
    gain, period = temperature or (None, None)
    block = 1 if tokens == 1 else MAX_TOKEN_BLOCK
    meets_fp8 = cache_scales is not None and gpu.has_fp8 and qkv.dtype == jnp.bfloat16
    queries, cache = triton_launch.launch(
        rope_cache,
        *(qkv, cos_sin, slot_mapping, query_norm, key_norm, positions, cache_scales, tokens),
        updates=[cache],
        outputs=[
            jax.ShapeDtypeStruct((tokens, heads, dim), jnp.float16 if meets_fp8 else qkv.dtype)
        ],
        grid=(triton.cdiv(tokens, block) * (heads + kv_heads),),
        gpu=gpu,
        num_warps=1 if tokens == 1 else 4,
        HEADS=heads,
        KV_HEADS=kv_heads,
        VALUE_HEADS=value_heads,
        VALUE_NORM=value_norm,
        DIM=dim,
        TURNING=(dim if cos_sin is None else cos_sin.shape[1]) // 2,
        PAGE=page_size,
        INTERLEAVED=interleaved,
        UNIT_NORM=unit_norm,
        EPS=eps,
        GAIN=gain,
        PERIOD=period,
        NATIVE=gpu.has_fp8,
        TOKEN_BLOCK=block,
        PAIR_BLOCK=triton.next_power_of_2(dim // 2),
    )
    return queries, cache
