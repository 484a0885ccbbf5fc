"""Latent attention and the indexer, against plain NumPy: in XLA, on a GPU, or interpreted."""

import os
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import fp8
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.attention.planner import Runs
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.indexer import IndexerShape, Projected, choose_keys
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.latent import LatentShape, cache_latents, latent_attention
from pallas_kernels.latent.schedule import latent_format, plan_latent
from pallas_kernels.lora_pool.adapters import ALIGNMENT, Adapters, count_columns
from pallas_kernels.lora_pool.segments import segment
from pallas_kernels.mixed_input import GroupQuantized, pack_codes
from pallas_kernels.moe import Routing, route
from pallas_kernels.target import Gpu
from tests.gpu_targets import TARGETS

pytest.importorskip("triton", reason="Triton is for Linux only")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}  # of a token's whole result
PAGE, ENTRY_SCALE, RANKS = 16, 0.25, (5, 20)
H100 = Gpu(90, 132, mosaic=True)

AWKWARD, DEEPSEEK = LatentShape(3, 88, 12, 20, 28), LatentShape(16, 512, 64, 128, 128)
FLASH = LatentShape(20, 512, 64, 192, 256)
INDEXER = IndexerShape(64, 128, 64, False, 2048)


class Case(NamedTuple):
    shape: LatentShape
    dtype: str
    runs: list[tuple[int, int]]  # each one's first position, and its tokens
    tokens: int
    fp8_cache: bool = False
    weight: str = "dense"
    adapted: bool = False
    expanded: int = 0  # the tokens that a GPU should expand
    shared: int = 0  # the first keys of all runs
    invariant: bool = False


DECODES, CHUNKS = [(0, 1), (37, 1), (700, 1)], [(150, 9), (70, 180), (0, 125)]
SMALL = {
    "one long context": Case(AWKWARD, "float32", [(300, 1)], 1),
    "only padding": Case(AWKWARD, "float16", [], 2),
    "FP8": Case(AWKWARD, "bfloat16", [*DECODES, (20, 23)], 32, True, "fp8"),
    "adapters": Case(AWKWARD, "float32", [*DECODES, (0, 19)], 32, weight="int4", adapted=True),
    "blocks of heads": Case(AWKWARD._replace(heads=67, interleaved=False), "float16", [(70, 2)], 2),
    "one token of 19 heads": Case(AWKWARD._replace(heads=19), "float16", [(70, 1)], 1),
    "many tokens of 19 heads": Case(AWKWARD._replace(heads=19), "float16", [(70, 1), (9, 66)], 96),
    "a shared prefix": Case(AWKWARD, "float16", [(270, 1), (290, 1), (256, 3)], 8, shared=256),
    "both forms": Case(AWKWARD, "float32", DECODES + CHUNKS, 512, adapted=True, expanded=305),
    "both forms in FP8": Case(AWKWARD, "bfloat16", CHUNKS, 512, True, "fp8", expanded=305),
    "sparse": Case(AWKWARD._replace(top_k=70), "bfloat16", [*DECODES, (66, 9)], 16, True),
    "sparse and expanded": Case(
        AWKWARD._replace(top_k=130), "float32", [(300, 3), (0, 125)], 512, expanded=125
    ),
    "invariant": Case(AWKWARD, "float16", [*DECODES, (20, 9)], 16, invariant=True),
}
LONG = [(20_000, 1), (3000, 1), (9000, 40), (5000, 1000), (0, 1500)]
REAL = {
    f"{name}, {shape.heads} heads, {'FP8' if is_fp8 else '16 bits'}": Case(
        shape, "bfloat16", runs, tokens, is_fp8, "fp8" if is_fp8 else "dense", is_fp8, expanded
    )
    for name, runs, tokens, expanded in [("one", LONG[:1], 1, 0), ("mixed", LONG, 4096, 2500)]
    for shape in (DEEPSEEK, FLASH)
    for is_fp8 in (False, True)
} | {"sparse": Case(DEEPSEEK._replace(heads=128, top_k=2048), "bfloat16", LONG[:3], 64)}


def wide(x):
    return np.asarray(fp8.widen(x) if x.dtype == jnp.uint8 else x, np.float64)


def normal(rng, dtype, *shape):
    values = jnp.asarray(rng.standard_normal(shape, np.float32))
    return fp8.narrow(values) if dtype == "uint8" else values.astype(dtype)


def rotated(x, cos_sin, interleaved):
    """Turns the start of x [..., dim] as complex numbers, by cos_sin [rotary]."""
    half, x = len(cos_sin) // 2, x.copy()
    a, b = (np.s_[: 2 * half : 2], np.s_[1 : 2 * half : 2])
    a, b = (a, b) if interleaved else (np.s_[:half], np.s_[half : 2 * half])
    turned = (x[..., a] + 1j * x[..., b]) * (cos_sin[:half] + 1j * cos_sin[half:])
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def paged(rng, runs, tokens, rotary, shared=0):
    """Returns a batch with its pages in no order, each token's places up to its own, and angles."""
    width = -(-max((start + count for start, count in runs), default=1) // PAGE)
    table = rng.permutation(width * (len(runs) + 1)).reshape(-1, width)
    table[:, : shared // PAGE] = table[0, : shared // PAGE]
    each = [(n + 1, start + i) for n, (start, count) in enumerate(runs) for i in range(count)]
    everywhere = (table[:, :, None] * PAGE + np.arange(PAGE)).reshape(len(table), -1)
    places = [everywhere[slot, : position + 1] for slot, position in each]
    slots, positions = jnp.array(each + [(-1, -1)] * (tokens - len(each)), jnp.int32).T
    angles = rng.uniform(0, 7, (tokens, rotary // 2))
    cos_sin = jnp.asarray(np.hstack([np.cos(angles), np.sin(angles)]), jnp.float32)
    return RaggedBatch(slots, positions, jnp.asarray(table, jnp.int32), None), places, cos_sin


def mapping_of(places, tokens):
    return jnp.array([own[-1] for own in places] + [-1] * (tokens - len(places)), jnp.int32)


def weight_of(rng, case):
    """Returns the weight as a kernel is given it, and its values."""
    shape = case.shape
    rows, rank = shape.heads * (shape.key_dim + shape.value_dim), shape.rank

    def scales(*grid):
        return rng.uniform(0.5, 1.5, grid).astype(np.float32) * rank**-0.5

    if case.weight == "fp8":
        side = 128 if rank == 512 else 32
        values, grid = normal(rng, "uint8", rows, rank), scales(-(-rows // side), -(-rank // side))
        factors = np.kron(grid, np.ones((side, side)))[:rows, :rank]
        return fp8.Fp8(values, jnp.asarray(grid), None, side, side), wide(values) * factors
    if case.weight == "int4":
        codes, grid = rng.integers(0, 16, (rows, rank)), scales(rows, -(-rank // 32)) / 4
        order, values = rng.permutation(rank), np.zeros((rows, rank))
        values[:, order] = (codes - 8) * grid.repeat(32, axis=1)[:, :rank]
        words = pack_codes(jnp.asarray(codes), "int4")
        fields = (words, jnp.asarray(grid), "int4", rank, 32)
        return GroupQuantized(*fields, order=jnp.asarray(order, jnp.int32)), values
    weight = normal(rng, case.dtype, rows, rank) * rank**-0.5
    return weight, wide(weight)


def adapters_of(rng, case, batch, values):
    """Gives the runs two adapters and none in turn. Returns them, and each one's whole weight."""
    rows, rank = values.shape
    lora_pool = normal(rng, case.dtype, 2, max(RANKS), ALIGNMENT + count_columns(rank, (rows,))) / 8
    owners = jnp.where(batch.slots < 0, -1, batch.slots % 3 - 1)
    segments = segment(owners, jnp.array([(0, 0), RANKS], jnp.int32), max(RANKS))
    adapters = Adapters(lora_pool, segments, jnp.array([1, 1], jnp.int32), rank, (rows,))
    own = (wide(each)[:used, ALIGNMENT:] for each, used in zip(lora_pool, RANKS, strict=True))
    return adapters, [values, *(values + m[:, rank : rank + rows].T @ m[:, :rank] for m in own)]


def schedule_for(case, gpu, max_length):
    form = latent_format(
        *(case.tokens, case.shape, gpu),
        itemsize=jnp.dtype(case.dtype).itemsize,
        fp8=case.fp8_cache,
        max_sequences=256,
        max_length=max_length,
        invariant=case.invariant,
    )
    starts, counts = np.array(case.runs, np.int32).reshape(-1, 2).T
    slots = 1 + np.arange(len(starts))
    common = case.shared * (slots > 1) if case.shared else None
    return Schedule.of(plan_latent(form, Runs(slots, starts, counts, common)), form)


def attention_operands(case, gpu):
    """Returns the arguments, the entries that each token sees, and each adapter's weight."""
    rng, shape = np.random.default_rng(0), case.shape
    batch, places, cos_sin = paged(rng, case.runs, case.tokens, shape.rotary, case.shared)
    if gpu:
        schedule = schedule_for(case, gpu, batch.page_table.shape[1] * PAGE)
        assert len(places) - schedule.words[0] == case.expanded
        batch = batch._replace(schedule=schedule)
    weight, values = weight_of(rng, case)
    adapters, merged = adapters_of(rng, case, batch, values) if case.adapted else (None, [values])
    chosen, width = None, shape.rank + shape.rotary + 16
    if top_k := shape.top_k:
        places = [rng.permutation(own)[:top_k] for own in places]
        chosen = np.full((case.tokens, top_k), 2**30, np.int32)
        for row, own in zip(chosen, places, strict=False):
            row[: len(own)] = own
    # No token may depend on an entry that it does not see, whatever has been left there.
    cache = normal(rng, "float32", batch.page_table.size * PAGE, width)
    is_seen = np.isin(np.arange(len(cache)), np.concatenate([[-1], *places]))
    cache = cache.at[~is_seen, shape.rank :].set(np.nan).reshape(-1, 1, 1, PAGE, width)
    arrays = {
        "queries": normal(rng, case.dtype, case.tokens, shape.heads, shape.key_dim + shape.rotary),
        "cos_sin": cos_sin,
        "cache": fp8.narrow(cache / ENTRY_SCALE) if case.fp8_cache else cache.astype(case.dtype),
        "batch": batch,
        "weight": weight,
        "cache_scales": jnp.array([ENTRY_SCALE, np.nan]) if case.fp8_cache else None,
        "adapters": adapters,
        "chosen": None if chosen is None else jnp.asarray(chosen),
    }
    return arrays, places, merged


def check_attention(case, run, gpu):
    """Compares with attention over keys and values that are expanded by a merged weight."""
    shape, (arrays, places, merged) = case.shape, attention_operands(case, gpu)
    scale = (shape.key_dim + shape.rotary) ** -0.5
    with batch_invariant(case.invariant):
        ours = wide(run(partial(latent_attention, gpu=gpu, shape=shape, scale=scale))(**arrays))
    assert not ours[len(places) :].any()
    entries = wide(arrays["cache"]).reshape(-1, arrays["cache"].shape[4])
    entries *= ENTRY_SCALE if case.fp8_cache else 1
    queries, cos_sin = wide(arrays["queries"]), wide(arrays["cos_sin"])
    slots = np.asarray(arrays["batch"].slots)
    for token in range(0, len(places), 1 if len(places) < 512 else 97):
        latents, rotary, _ = np.split(entries[places[token]], [shape.rank, -16], axis=1)
        both = latents @ merged[slots[token] % len(merged)].T
        keys, values = np.split(both.reshape(len(both), shape.heads, -1), [shape.key_dim], axis=2)
        plain, turning = np.split(queries[token], [shape.key_dim], axis=1)
        scores = np.einsum("hd,khd->hk", plain, keys)
        scores += rotated(turning, cos_sin[token], shape.interleaved) @ rotary.T
        weights = np.exp(scale * scores)
        want = np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), values)
        error = np.linalg.norm(ours[token] - want) / np.linalg.norm(want)
        assert error <= TOLERANCE[case.dtype], token


STORES = [("float32", False, 40, True), ("bfloat16", True, 0, False), ("float16", False, 0, True)]


def check_store(dtype, fp8_cache, query_rank, interleaved, run, gpu):
    rng, shape = np.random.default_rng(0), AWKWARD._replace(interleaved=interleaved)
    batch, places, cos_sin = paged(rng, [(14, 5)], 6, shape.rotary)
    x = normal(rng, dtype, 6, query_rank + 100).at[1, query_rank].set(np.inf).at[2, -1].set(np.nan)
    norm, query_norm = normal(rng, dtype, 88), normal(rng, dtype, query_rank)
    before = normal(rng, "uint8" if fp8_cache else dtype, batch.page_table.size, 1, 1, PAGE, 116)
    normed, cache = run(partial(cache_latents, gpu=gpu, shape=shape, eps=0.01))(
        *(x, cos_sin, before, mapping_of(places, 6)),
        norm=norm,
        query_norm=query_norm if query_rank else None,
        cache_scales=jnp.array([ENTRY_SCALE, np.nan]) if fp8_cache else None,
    )

    def rms_norm(x, weight):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 0.01) * wide(weight)

    want, close = wide(before).reshape(-1, 116), 0.07 if fp8_cache else 4 * TOLERANCE[dtype]
    for token, (own, row) in enumerate(zip(places, wide(x)[:, query_rank:], strict=False)):
        want[own[-1], :100] = [0] * 88 + [np.nan] * 12
        if np.isfinite(row).all():
            entry = [
                *rms_norm(row[:88], norm),
                *rotated(row[88:], wide(cos_sin)[token], interleaved),
            ]
            want[own[-1], :100] = np.array(entry) / (ENTRY_SCALE if fp8_cache else 1)
    np.testing.assert_allclose(wide(cache).reshape(want.shape), want, close, close / 16)
    if query_rank:
        want = rms_norm(wide(x)[:, :query_rank], query_norm)
        np.testing.assert_allclose(wide(normed), want, close)


class Choice(NamedTuple):
    shape: IndexerShape
    dtype: str
    runs: list[tuple[int, int]]
    tokens: int
    fp8_cache: bool = False


SMALL_INDEXER = IndexerShape(20, 24, 12, False, 13)
CHOICES = {
    "across top-k": Choice(SMALL_INDEXER, "float32", [(1100, 1), (0, 1), (10, 5)], 8),
    "FP8": Choice(SMALL_INDEXER._replace(interleaved=True), "bfloat16", [(200, 2)], 2, True),
    # With one head, half of the scores are zero, and a negative weight makes those the best.
    "ties": Choice(SMALL_INDEXER._replace(heads=1), "float32", [(150, 5), (20, 3)], 8),
}
REAL_CHOICES = {
    "128k": Choice(INDEXER, "bfloat16", [(131_000, 1), (9000, 1), (2040, 16)], 32, True),
    "passes": Choice(INDEXER._replace(heads=32), "bfloat16", [(131_000, 1), (0, 4000)], 4096),
}


def indexer_operands(case):
    rng, (shape, dtype, runs, tokens, fp8_cache) = np.random.default_rng(0), case
    batch, places, cos_sin = paged(rng, runs, tokens, shape.rotary)
    queries = normal(rng, dtype, tokens, shape.heads * shape.dim)
    keys, weights = (
        normal(rng, dtype, tokens, shape.dim),
        normal(rng, "float32", tokens, shape.heads),
    )
    size = (batch.page_table.size, 1, 1, PAGE, 64 + shape.dim)
    arrays = {
        "projected": Projected(queries, 3 * keys + 1, weights),
        "norm": (normal(rng, dtype, shape.dim), normal(rng, dtype, shape.dim)),
        "cos_sin": cos_sin,
        "cache": normal(rng, "uint8" if fp8_cache else dtype, *size),
        "slot_mapping": mapping_of(places, tokens),
        "batch": batch,
    }
    return arrays, places


def check_choice(case, run, gpu):
    shape, (arrays, places) = case.shape, indexer_operands(case)
    chosen, cache = run(partial(choose_keys, gpu=gpu, shape=shape, eps=0.01))(**arrays)
    queries, keys, weights = map(wide, arrays["projected"])
    cos_sin, (gain, bias) = wide(arrays["cos_sin"]), map(wide, arrays["norm"])
    keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + 0.01)
    entries, want = (wide(each).reshape(-1, 64 + shape.dim) for each in (cache, arrays["cache"]))
    for own, key, angles in zip(places, keys * gain + bias, cos_sin, strict=False):
        want[own[-1], 64:] = rotated(key, angles, shape.interleaved)
    close = 0.07 if case.fp8_cache else TOLERANCE[case.dtype]
    np.testing.assert_allclose(entries, want, close, close / 8)
    for token in range(0, len(places), 1 if len(places) < 512 else 97):
        own, query = places[token], queries[token].reshape(shape.heads, -1)
        by_head = entries[own, 64:] @ rotated(query, cos_sin[token], shape.interleaved).T
        scores, ours = by_head.clip(0) @ weights[token], np.asarray(chosen[token, : len(own)])
        best = np.sort(np.argsort(-scores, kind="stable")[: shape.top_k])
        if case.dtype == "float32":
            assert ours.tolist() == own[best].tolist()
        # Rounded queries may swap keys that are nearly tied.
        is_chosen = np.isin(own, ours)
        assert ours.tolist() == own[is_chosen].tolist()
        assert scores[is_chosen].min() >= scores[best].min() - TOLERANCE[case.dtype] * scores.std()


def check_routing(run, gpu):
    """Under a softmax a group is as good as its best expert, however large the logits are."""
    logits = normal(np.random.default_rng(0), "float32", 9, 12) + 30
    routing = Routing(3, 12, "softmax", False, groups=4, chosen_groups=2, scale=16.0)
    choose = partial(route, routing=routing, first=None, gpu=gpu)
    routes = run(choose)(logits, jnp.zeros(9, jnp.int32))
    scores = np.exp(wide(logits)) / np.exp(wide(logits)).sum(axis=1, keepdims=True)
    best = scores.reshape(9, 4, 3).max(axis=2)
    allowed = scores * (best >= np.sort(best)[:, -2:-1]).repeat(3, axis=1)
    np.testing.assert_array_equal(routes.experts, np.argsort(-allowed)[:, :3])
    np.testing.assert_allclose(routes.routing_weights, 16 * -np.sort(-allowed)[:, :3], 1e-5)


def test_the_reference_routes_by_groups_under_a_softmax():
    check_routing(jax.jit, None)


@pytest.mark.parametrize(
    "name", ["FP8", "sparse", pytest.param("adapters", marks=pytest.mark.slow)]
)
def test_the_absorbed_reference_matches_expanded_attention(name):
    check_attention(SMALL[name], jax.jit, None)


def test_the_reference_caches_only_finite_latents():
    check_store(*STORES[0], jax.jit, None)


@pytest.mark.parametrize("name", CHOICES)
def test_the_reference_chooses_the_best_keys(name):
    check_choice(CHOICES[name], jax.jit, None)


@pytest.mark.parametrize(
    ("runs", "expanded"),
    [
        ([(0, 2048)], 2048),
        ([(90_000, 1), (60_000, 100), (60_000, 1000)], 1000),  # a short turn on a long context
        ([(150_000, 1000), (0, 1000)], 1000),  # the first has too many keys to expand
        ([(0, 1)] * 200, 0),
    ],
)
def test_a_run_is_expanded_where_that_is_less_work_and_fits(runs, expanded):
    schedule = schedule_for(Case(DEEPSEEK, "bfloat16", runs, 2048), H100, 163_840)
    assert sum(count for _, count in runs) - schedule.words[0] == expanded


def test_sparse_decodes_have_the_same_tasks_at_any_length_beyond_top_k():
    shape = DEEPSEEK._replace(top_k=2048)
    short, long = (
        schedule_for(Case(shape, "bfloat16", [(length, 1)] * 8, 8), H100, 163_840).words
        for length in (2048, 131_072)
    )
    np.testing.assert_array_equal(short, long)


@pytest.fixture
def gpu():
    (device, *_) = jax.devices()
    capability = int(device.compute_capability.replace(".", ""))
    return Gpu(capability, device.core_count, mosaic=capability == 90)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | REAL)
def test_attention_on_the_gpu(name, gpu):
    check_attention((SMALL | REAL)[name], jax.jit, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("case", STORES)
def test_caching_on_the_gpu(case, gpu):
    check_store(*case, jax.jit, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHOICES | REAL_CHOICES)
def test_choosing_on_the_gpu(name, gpu):
    check_choice((CHOICES | REAL_CHOICES)[name], jax.jit, gpu)


@pytest.mark.gpu
def test_routing_on_the_gpu(gpu):
    check_routing(jax.jit, gpu)


FITTED = [
    Case(DEEPSEEK, "bfloat16", [], 1, weight="fp8"),
    Case(DEEPSEEK, "bfloat16", [], 64, True, "fp8", True),
    Case(FLASH, "bfloat16", [], 1),
    Case(FLASH, "bfloat16", [], 128, True),
    Case(FLASH, "bfloat16", [], 1024, adapted=True),
    Case(FLASH, "bfloat16", [], 1024, True),
    Case(DEEPSEEK._replace(heads=128), "bfloat16", [], 64),
    Case(DEEPSEEK._replace(top_k=2048), "bfloat16", [], 8, True),
]


def launches_for(case, capability):
    from tests.kernels.test_resources import launches_on

    arrays, *_ = attention_operands(case, Gpu(capability, TARGETS[capability][0]))
    size = (4096, 1, 1, PAGE, 704 if case.shape.top_k else 576)
    arrays["cache"] = jax.ShapeDtypeStruct(size, arrays["cache"].dtype)
    arrays["batch"] = arrays["batch"]._replace(page_table=jnp.zeros((8, 2048), jnp.int32))
    return launches_on(capability, latent_attention, arrays, shape=case.shape, scale=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
def test_kernels_fit_each_gpu_at_real_shapes(capability):
    from tests.kernels.test_resources import MAX_SPILLED_BYTES, check_fit, launches_on

    for case in FITTED:
        # Tiles of 64 rows leave the addresses of their results in memory while their loop runs.
        check_fit(launches_for(case, capability), 320 if capability == 90 else MAX_SPILLED_BYTES)
    check_fit(launches_for(Case(DEEPSEEK, "float32", [], 512), capability), np.inf)
    for fp8_cache in (False, True):
        arrays, _ = indexer_operands(Choice(INDEXER, "bfloat16", [(9000, 1)], 8, fp8_cache))
        check_fit(launches_on(capability, choose_keys, arrays, shape=INDEXER, eps=1e-6))


if INTERPRETED:
    from tests.kernels import interpreter

    @pytest.fixture
    def interpreted(monkeypatch):
        monkeypatch.setattr("pallas_kernels.triton_launch.launch", interpreter.launch)
        return lambda function: function, Gpu(90, 12)

    @pytest.mark.parametrize("name", SMALL)
    def test_interpreted_attention(name, interpreted):
        check_attention(SMALL[name], *interpreted)

    def test_interpreted_routing(interpreted):
        check_routing(*interpreted)

    @pytest.mark.parametrize("case", STORES)
    def test_interpreted_caching(case, interpreted):
        check_store(*case, *interpreted)

    @pytest.mark.parametrize("name", CHOICES)
    def test_interpreted_choosing(name, interpreted, monkeypatch):
        monkeypatch.setattr("pallas_kernels.indexer.operands.MAX_SCORE_BYTES", 8000)  # in passes
        check_choice(CHOICES[name], *interpreted)

else:

    @pytest.mark.slow
    def test_kernels_in_the_interpreter():
        """Triton chooses its interpreter when it is imported, so that takes another process."""
        command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "interpreted"]
        variables = os.environ | {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-4000:]
