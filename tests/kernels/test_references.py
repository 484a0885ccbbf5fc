"""The XLA references, against implementations that share nothing with them."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from pallas_kernels.attention import dense_attention
from pallas_kernels.attention.dense import packed_attention
from pallas_kernels.lora import adapted_linear
from pallas_kernels.lora_pool.adapters import ALIGNMENT
from pallas_kernels.lora_pool.segments import segment
from pallas_kernels.rope_cache import rotate_and_cache
from pallas_kernels.sampling import NON_FINITE, sample
from tests.kernels.cases import (
    attention_case,
    check_non_finite_patches,
    check_non_finite_tokens,
    lora_case,
    packed_tower_case,
    planned_attention,
    rope_case,
    sampling_case,
    sampling_settings,
    token_slots,
    tower_case,
)


def from_fp8(cache, scales):
    stored = torch.tensor(np.asarray(cache)).view(torch.float8_e4m3fn)
    return stored.float().numpy() * np.asarray(scales)[:, None, None]


@pytest.mark.parametrize(
    ("parts", "window", "page_size"),
    [("", None, 16), ("", 8, 1), ("", 150, 256), ("chunked fp8", 150, 4), ("images", 8, 16)],
)
def test_attention_matches_torch(parts, window, page_size):
    runs = [(300, 1), (0, 1), (140, 37), (0, 5)]
    arrays, options = attention_case(runs, 48, 6, 2, 24, "float32", parts, window, page_size)
    out = np.asarray(jax.jit(partial(planned_attention, gpu=None, **options))(**arrays))
    queries, cache, batch, *scales = jax.device_get(list(arrays.values()))
    cache = from_fp8(cache, *scales) if scales else cache
    for token, (slot, position) in enumerate(zip(batch.slots, batch.positions, strict=True)):
        if position < 0:
            assert not out[token].any()
            continue
        seen = np.arange(position + 1)[-(window or 0) :]
        if "images" in parts:
            seen = np.arange(seen[0], batch.horizons[token] + 1)
        if "chunked" in parts:
            seen = seen[seen // window == position // window]
        entries = torch.tensor(
            cache[batch.page_table[slot, seen // page_size], :, :, seen % page_size]
        )
        keys, values = entries.permute(2, 1, 0, 3)
        expected = torch.nn.functional.scaled_dot_product_attention(
            torch.tensor(queries[token])[:, None], keys, values, enable_gqa=True
        )
        np.testing.assert_allclose(out[token], expected[:, 0], atol=1e-5)


@pytest.mark.parametrize(("parts", "window"), [("sinks", None), ("sinks fp8", 150)])
def test_attention_with_sinks_matches_transformers(parts, window):
    arrays, options = attention_case([(200, 5)], 8, 6, 2, 24, "float32", parts, window)
    out = np.asarray(jax.jit(partial(planned_attention, gpu=None, **options))(**arrays))
    queries, cache, batch, sinks, *scales = jax.device_get(list(arrays.values()))
    cache = from_fp8(cache, *scales) if scales else cache
    layer = SimpleNamespace(sinks=torch.tensor(sinks), num_key_value_groups=3, training=False)
    for token, position in enumerate(batch.positions[:5]):
        seen = np.arange(position + 1)[-(window or 0) :]
        entries = cache[batch.page_table[batch.slots[0], seen // 16], :, :, seen % 16]
        keys, values = torch.tensor(entries).permute(2, 1, 0, 3)[:, None]
        query = torch.tensor(queries[token])[None, :, None]
        expected, _ = eager_attention_forward(layer, query, keys, values, None, options["scale"])
        np.testing.assert_allclose(out[token], expected[0, 0], atol=1e-5)
    assert not out[5:].any()


def test_dense_attention_matches_torch():
    arrays, options = tower_case(2, 1025, 2, 24, "float32")
    out = jax.jit(partial(dense_attention, gpu=None, **options))(**arrays)
    heads = [torch.tensor(np.asarray(arrays[name])).transpose(1, 2) for name in "qkv"]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, **options)
    np.testing.assert_allclose(out, expected.transpose(1, 2), atol=1e-5)


def test_packed_attention_matches_torch_on_each_segment():
    lengths = [4, 1030, 64, 1]
    arrays, options = packed_tower_case(lengths, 2, 24, "float32")
    out = jax.jit(partial(packed_attention, gpu=None, **options))(**arrays)
    heads = [
        torch.tensor(np.asarray(arrays[name])).transpose(0, 1).split(lengths, 1) for name in "qkv"
    ]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, **options)
    np.testing.assert_allclose(out, torch.cat([*map(attend, *heads)], 1).transpose(0, 1), atol=1e-5)


def test_a_patch_that_is_not_finite_reaches_only_its_own_segment():
    check_non_finite_patches(
        lambda arrays, options: packed_attention(**arrays, gpu=None, **options)
    )


def test_an_fp8_cache_holds_the_nearest_scaled_values_and_saturates():
    arrays, options = rope_case(21, 4, 2, 24, "float32", "nope fp8")
    arrays["qkv"] = arrays["qkv"].at[0, :, :2].set([3e38, -3e38])
    _, cache = jax.jit(partial(rotate_and_cache, gpu=None, **options))(**arrays)
    qkv, slot_mapping, scales = (
        np.array(arrays[name]) for name in ("qkv", "slot_mapping", "cache_scales")
    )
    entries = torch.tensor(qkv[slot_mapping >= 0, 4:]).reshape(-1, 2, 2, 24).transpose(1, 2)
    entries = (entries / torch.tensor(scales)[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    pages, offsets = np.divmod(slot_mapping[slot_mapping >= 0], 16)
    np.testing.assert_array_equal(cache[pages, :, :, offsets], entries.view(torch.uint8))


def test_interleaved_pairs_turn_like_complex_numbers_before_the_unit_norm():
    arrays, options = rope_case(5, 4, 2, 24, "float32", "interleaved unit temperature")
    queries, _ = jax.jit(partial(rotate_and_cache, gpu=None, **options))(**arrays)
    cos, sin = np.split(np.asarray(arrays["cos_sin"])[:, None], 2, axis=-1)
    turned = np.array(arrays["qkv"][:, :4]).view(np.complex64) * (cos + 1j * sin)
    turned /= np.sqrt(np.mean(abs(turned) ** 2, axis=-1, keepdims=True) / 2 + 0.5)
    turned *= 1 + 0.3 * np.log(1 + (np.asarray(arrays["positions"]) + 1) // 3)[:, None, None]
    np.testing.assert_allclose(queries, np.dstack([turned.real, turned.imag]), atol=1e-6)


@pytest.mark.parametrize("parts", ["", "fp8"])
def test_a_non_finite_token_reaches_only_the_queries_that_see_it(parts):
    check_non_finite_tokens("float32", parts, jax.jit, None)


@pytest.mark.parametrize("tokens", [1, 70])
def test_each_token_gets_the_product_with_its_own_merged_weight(tokens):
    ranks, outputs = [3, 0, 20], (40, 12, 12)
    arrays, _ = lora_case(tokens, ranks, 72, outputs, "float32", "")
    y = adapted_linear(**arrays, gpu=None)
    lora_pool = np.asarray(arrays["adapters"].lora_pool, np.float64)[:, :, 3 * ALIGNMENT :]
    for token, slot in enumerate(token_slots(tokens, ranks)):
        rows = lora_pool[slot, : 0 if slot < 0 else ranks[slot]]
        *matrices, _ = np.split(rows, np.cumsum([72, 72, 72, *outputs]), axis=1)
        delta = np.vstack([b.T @ a for a, b in zip(matrices[:3], matrices[3:], strict=True)])
        merged = np.asarray(arrays["weight"]) + delta
        np.testing.assert_allclose(y[token], merged @ np.asarray(arrays["x"][token]), atol=2e-5)


@pytest.mark.parametrize(("tokens", "slots"), [(2, 8), (16, 1), (64, 8), (640, 3)])
def test_segments_hold_each_token_once_beside_those_of_its_adapter(tokens, slots):
    rng, ranks = np.random.default_rng(0), np.arange(1, slots + 1, dtype=np.int32)[None]
    grouped = jax.jit(partial(segment, max_rank=slots))
    for _ in range(50):
        owners = rng.choice(slots + 1, tokens, p=rng.dirichlet([0.5] * (slots + 1))) - 1
        members, chosen, (rank,), _ = jax.device_get(grouped(owners, ranks))
        assert sorted(members[members >= 0]) == list(range(tokens))
        for row, slot, own_rank in zip(members, chosen, rank, strict=True):
            assert set(owners[row[row >= 0]]) <= {slot if own_rank else -1}
            assert own_rank in (0, slot + 1)


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [(1.0, 0, 0, 1), (0.6, 0, 0, 0.9), (1.5, 0, 7, 1), (1.0, 0.1, 0, 1), (2.0, 0.2, 12, 0.7)],
)
def test_draws_follow_transformers_distribution(temperature, min_p, top_k, top_p):
    draws, logits = 20_000, np.random.default_rng(0).standard_normal(40, np.float32)
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    for warper in MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    expected = draws * scores.softmax(1)[0].numpy()
    settings = sampling_settings(draws, temperature, min_p, top_p, top_k)
    tokens = sample(np.tile(logits, (draws, 1)), settings, gpu=None)
    counts = np.bincount(tokens, minlength=40)
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_only_rows_that_cannot_be_sampled_are_flagged():
    arrays, _ = sampling_case(24, 259)
    assert np.flatnonzero(sample(**arrays, gpu=None) == NON_FINITE).tolist() == [1, 2, 3]
