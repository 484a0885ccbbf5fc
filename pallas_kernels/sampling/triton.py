"""Sampling with no sort, in two kernels.

`summarize_chunks` spreads over the whole GPU and reads every logit once. `sample_rows` gives each
row a program, which learns from the summaries which chunks can matter and reads only those.

For top_p, it draws first and then checks that the token lies within the nucleus. If it does not,
the nucleus holds only likelier tokens, so it draws again among those. The noise is fixed, so this
ends on the very token that masking first would give, usually at the first try.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.sampling.settings import NON_FINITE, Sampling
from pallas_kernels.target import Gpu

CHUNK = 256  # tokens
SUMMARIZED_AT_ONCE, SCANNED_AT_ONCE = 4, 32  # chunks
INF = tl.constexpr(float("inf"))
SLACK = tl.constexpr(1e-3)  # far more than the rounding of a score that can win


class Sizes(NamedTuple):
    vocabulary: int
    chunk: int
    chunks: int
    at_once: int  # chunks


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _uniform(tokens, key):
    bits = _mix(_mix(tokens.to(tl.uint32) + key[0]) ^ key[1])
    return (bits.to(tl.float32) + 0.5) * 2.0**-32


@triton.jit
def _gumbel(tokens, key):
    """-log(-log(1 - u)), which is never more than -log(u)."""
    u = tl.minimum(_uniform(tokens, key), 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u's digits.
    exponential = tl.where(u < 0.01, u * (1.0 + u * (0.5 + u * (1.0 / 3.0))), -tl.log(1.0 - u))
    return -tl.log(exponential)


@triton.jit
def _load_settings(settings, row):
    words = settings + row * 6
    temperature = tl.load(words).to(tl.float32, bitcast=True)
    min_p = tl.load(words + 1).to(tl.float32, bitcast=True)
    top_p = tl.load(words + 2).to(tl.float32, bitcast=True)
    top_k = tl.load(words + 3).to(tl.int32)
    return temperature, min_p, top_p, top_k, (tl.load(words + 4), tl.load(words + 5))


@triton.jit
def summarize_chunks(
    logits,
    settings,
    peaks,
    masses,
    ceilings,
    leaders,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Of each chunk: its largest logit, with NaN counted as infinity. Relative to that, its mass,
    and a ceiling on its noisy scores. And its leader, the token that sets the ceiling."""
    row, chunks = tl.program_id(1), tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    tokens = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(logits + row.to(tl.int64) * VOCAB + tokens, tokens < VOCAB, -INF)
    temperature, _, _, top_k, key = _load_settings(settings, row)
    slot_mapping, live = row * CHUNKS + chunks, chunks < CHUNKS
    peak = tl.max(tl.where(x == x, x, INF), axis=1)
    tl.store(peaks + slot_mapping, peak, live)
    if (temperature > 0) & (top_k <= 0):  # top_k leaves so few chunks that peaks are enough
        weights = tl.exp((x - tl.where(peak == -INF, 0.0, peak)[:, None]) * (1.0 / temperature))
        # A ceiling takes one logarithm for the chunk. Exact scores take two for each token.
        odds = weights / _uniform(tokens, key)
        best = tl.max(odds, axis=1)
        tl.store(masses + slot_mapping, tl.sum(weights, axis=1), live)
        tl.store(ceilings + slot_mapping, tl.log(best) + SLACK, live)
        tl.store(
            leaders + slot_mapping, tl.min(tl.where(odds == best[:, None], tokens, VOCAB), 1), live
        )


@triton.jit
def _first_best(scores, tokens, SIZE: tl.constexpr):
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, SIZE - 1))


@triton.jit
def _shortlist(shortlist, wanted):
    """Writes down the chunks that are wanted, and counts them."""
    ends = tl.cumsum(wanted.to(tl.int32), 0)
    tl.debug_barrier()  # threads read each other's entries
    tl.store(shortlist + ends - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def _read(row, shortlist, start, count, SIZES: tl.constexpr):
    """Returns the tokens and the logits of some chunks on the shortlist."""
    entries = start + tl.arange(0, SIZES.at_once)[:, None]
    chunks = tl.load(shortlist + entries, entries < count, SIZES.chunks)
    tokens = chunks * SIZES.chunk + tl.arange(0, SIZES.chunk)[None, :]
    return tokens, tl.load(row + tokens, tokens < SIZES.vocabulary, -INF)


@triton.jit
def _compare(x, middle, count, above, below):
    """Counts the values over `middle`, and keeps the nearest on each side of it."""
    return (
        count + (x > middle).to(tl.int32),
        tl.minimum(above, tl.where(x > middle, x, INF)),
        tl.maximum(below, tl.where(x > middle, -INF, x)),
    )


@triton.jit
def _kth_largest(values, shortlist, listed, k, low, peak, SIZES: tl.constexpr):
    """Returns the k-th largest of `values`, or of a row's chunks that are on a shortlist.

    It bisects between bounds that move onto values, so that ties end it too.
    """
    high = peak
    while low < high:
        # Until there is a lower bound, step down from the peak in growing strides.
        middle = tl.where(low == -INF, high - 2.0 * (peak - high) - 4.0, 0.5 * low + 0.5 * high)
        middle = tl.where(middle < high, middle, low)
        if shortlist is None:
            count, above, below = _compare(values, middle, 0, INF, -INF)
        else:
            count = tl.full((SIZES.at_once, SIZES.chunk), 0, tl.int32)
            above, below = (
                tl.full(count.shape, INF, tl.float32),
                tl.full(count.shape, -INF, tl.float32),
            )
            for start in range(0, listed, SIZES.at_once):
                x = _read(values, shortlist, start, listed, SIZES)[1]
                count, above, below = _compare(x, middle, count, above, below)
        larger = tl.sum(count)
        low = tl.where(larger >= k, tl.min(above), low)
        high = tl.where(larger == k, low, tl.where(larger < k, tl.max(below), high))
    return low


@triton.jit
def _passes(x, floor, STRICT: tl.constexpr):
    return x > floor if STRICT else x >= floor


@triton.jit
def _mass(row, shortlist, peaks, floor, draw, SIZES: tl.constexpr, STRICT: tl.constexpr):
    """Returns the probability mass of the logits from `floor` up, or above it if STRICT."""
    peak, coldness, _ = draw
    listed = _shortlist(shortlist, _passes(peaks, floor, STRICT) & (peaks > -INF))
    mass = tl.full((SIZES.at_once, SIZES.chunk), 0, tl.float32)
    for start in tl.range(0, listed, SIZES.at_once, num_stages=3):
        x = _read(row, shortlist, start, listed, SIZES)[1]
        mass += tl.exp(tl.where(_passes(x, floor, STRICT), (x - peak) * coldness, -INF))
    return tl.sum(mass)


@triton.jit
def _winner(row, shortlist, summary, floor, draw, SIZES: tl.constexpr, STRICT: tl.constexpr):
    """Returns the token that is drawn from the logits that `_mass` counts.

    Only a chunk whose ceiling reaches the best leader can hold it.
    """
    peaks, ceilings, leader_logits, leader_scores = summary
    peak, coldness, key = draw
    to_beat = tl.max(tl.where(_passes(leader_logits, floor, STRICT), leader_scores, -INF))
    wanted = _passes(peaks, floor, STRICT) & (peaks > -INF) & (ceilings >= to_beat)
    listed = _shortlist(shortlist, wanted)
    best, token = tl.full((), -INF, tl.float32), tl.zeros((), tl.int32)
    for start in range(0, listed, SIZES.at_once):
        tokens, x = _read(row, shortlist, start, listed, SIZES)
        scaled = tl.where(_passes(x, floor, STRICT), (x - peak) * coldness, -INF)
        score, rival = _first_best(scaled + _gumbel(tokens, key), tokens, SIZES.vocabulary)
        best, token = tl.maximum(score, best), tl.where(score > best, rival, token)
    return token


@triton.jit
def sample_rows(
    logits,
    settings,
    summaries,
    out,
    shortlist,
    SIZES: tl.constexpr,
    CHUNK_BLOCK: tl.constexpr,
    NON_FINITE: tl.constexpr,
):
    row = logits + tl.program_id(0).to(tl.int64) * SIZES.vocabulary
    shortlist += tl.program_id(0) * SIZES.chunks
    temperature, min_p, top_p, top_k, key = _load_settings(settings, tl.program_id(0))
    chunks = tl.arange(0, CHUNK_BLOCK)
    slot_mapping, live = tl.program_id(0) * SIZES.chunks + chunks, chunks < SIZES.chunks
    peaks = tl.load(summaries[0] + slot_mapping, live, -INF)
    peak, chunk = _first_best(peaks, chunks, SIZES.chunks)
    if tl.abs(peak) == INF:
        token = tl.full((), NON_FINITE, tl.int32)
    elif temperature > 0:
        coldness = 1.0 / temperature
        draw, offsets = (peak, coldness, key), (peaks - peak) * coldness
        known = live & (top_k <= 0)
        masses = tl.load(summaries[1] + slot_mapping, known, 0.0) * tl.exp(offsets)
        ceilings = tl.load(summaries[2] + slot_mapping, known, INF) + offsets
        leaders = tl.load(summaries[3] + slot_mapping, known, SIZES.vocabulary)
        leader_logits = tl.load(row + leaders, leaders < SIZES.vocabulary, -INF)
        leader_scores = (leader_logits - peak) * coldness + _gumbel(leaders, key)
        summary = (peaks, ceilings, leader_logits, leader_scores)

        floor = peak + temperature * tl.log(min_p)
        if top_k > 0:
            # k chunks reach the k-th peak, so the others hold none of the k largest logits.
            low = _kth_largest(peaks, None, None, top_k, tl.full((), -INF, tl.float32), peak, SIZES)
            listed = _shortlist(shortlist, (peaks >= low) & (peaks > -INF))
            floor = tl.maximum(floor, _kth_largest(row, shortlist, listed, top_k, low, peak, SIZES))
        token = _winner(row, shortlist, summary, floor, draw, SIZES, False)
        unsure, total = top_p < 1, tl.sum(masses)
        if unsure & ((top_k > 0) | (min_p > 0)):
            total = _mass(row, shortlist, peaks, floor, draw, SIZES, False)
        while unsure:
            own = tl.load(row + token)
            likelier = _mass(row, shortlist, peaks, own, draw, SIZES, True)
            unsure = (likelier > 0) & (likelier >= top_p * total)
            if unsure:
                token = _winner(row, shortlist, summary, own, draw, SIZES, True)
    else:
        tokens = chunk * SIZES.chunk + tl.arange(0, SIZES.chunk)
        x = tl.load(row + tokens, tokens < SIZES.vocabulary, -INF)
        token = _first_best(x, tokens, SIZES.vocabulary)[1]
    tl.store(out + tl.program_id(0), token)


def sample(logits: jax.Array, settings: Sampling, gpu: Gpu) -> jax.Array:
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    at_once = min(SCANNED_AT_ONCE, triton.next_power_of_2(chunks))
    words = jnp.stack([jax.lax.bitcast_convert_type(field, jnp.uint32) for field in settings], 1)
    floats, ids = (jax.ShapeDtypeStruct((rows, chunks), kind) for kind in (jnp.float32, jnp.int32))
    summaries = triton_launch.launch(
        summarize_chunks,
        *(logits, words),
        outputs=[floats, floats, floats, ids],
        grid=(triton.cdiv(chunks, SUMMARIZED_AT_ONCE), rows),
        gpu=gpu,
        num_warps=1,  # so no sum goes through shared memory
        VOCAB=vocabulary,
        CHUNK=CHUNK,
        CHUNKS=chunks,
        AT_ONCE=SUMMARIZED_AT_ONCE,
    )
    tokens, _ = triton_launch.launch(
        sample_rows,
        *(logits, words, tuple(summaries)),
        outputs=[jax.ShapeDtypeStruct((rows,), jnp.int32), ids],
        grid=(rows,),
        gpu=gpu,
        num_warps=max(1, at_once * CHUNK // 512),
        SIZES=Sizes(vocabulary, CHUNK, chunks, at_once),
        CHUNK_BLOCK=triton.next_power_of_2(chunks),
        NON_FINITE=NON_FINITE,
    )
    return tokens
