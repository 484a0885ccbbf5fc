"""Inputs for each operation, at the shard shapes of real models."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.types.window import AttentionWindow
from pallas_kernels.attention import RaggedBatch, paged_attention, schedule_format
from pallas_kernels.attention.planner import Runs, Sight, plan_attention
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.attention.tiles import Heads
from pallas_kernels.fp8 import Fp8, quantize_rows
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.linear import linear
from pallas_kernels.lora import adapted_experts, adapted_linear
from pallas_kernels.lora_pool.adapters import ALIGNMENT, Adapters, count_columns
from pallas_kernels.lora_pool.segments import Owners, segment
from pallas_kernels.moe import Routing, route
from pallas_kernels.packed import pack
from pallas_kernels.rope_cache import rotate_and_cache
from pallas_kernels.sampling import Sampling

# Hidden width, MLP width, query heads, KV heads, head size and window, of Gemma 3 1B, 4B and 27B.
GEMMA_SHAPES = [
    (1152, 6912, 4, 1, 256, 512),
    (2560, 10240, 8, 4, 256, 1024),
    (5376, 21504, 32, 16, 128, 1024),
]
NO_RUNS = Runs(*np.zeros((3, 0), np.int32))


def normal(rng, shape, dtype, scale=1.0):
    return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype)))


def norm_weight(rng, size, dtype, parts):
    """Return a norm's weight. With `wide-norm` it has a value that float16 cannot hold."""
    if "wide-norm" in parts:
        return normal(rng, size, "float32").at[0].set(1e5)
    return normal(rng, size, dtype) if "norm" in parts else None


def inputs(rng, shape, dtype, parts, scale=3.0):
    """Return random activations. With `wide-norm` they are small where the norm is large."""
    x = normal(rng, shape, dtype, scale)
    return x.at[..., 0].set(1e-4) if "wide-norm" in parts else x


def activation(parts):
    if "relu2" in parts:
        return "relu2"
    return "gelu_tanh" if "gelu" in parts else "clamped" if "clamped" in parts else "silu"


def gate_options(parts):
    return {"gate": activation(parts)} if "gated" in parts or "relu2" in parts else {}


def gate_bias(rng, shape, dtype, parts):
    """Return a first product's bias. With `clamped`, it takes many values past both limits."""
    return (
        normal(rng, shape, dtype, 6.0 if "clamped" in parts else 1.0) if "bias" in parts else None
    )


def expert_biases(rng, held, width, hidden, dtype, parts):
    after = normal(rng, (held, hidden), dtype, 5.0) if "bias" in parts else None
    return gate_bias(rng, (held, 2 * width), dtype, parts), after


def linear_case(tokens, width, out, dtype, parts):
    rng = np.random.default_rng(0)
    rows = 2 * out if "gated" in parts else out
    arrays = {
        "x": inputs(rng, (tokens, width), dtype, parts),
        "weight": normal(rng, (rows, width), dtype, width**-0.5),
        "norm": norm_weight(rng, width, dtype, parts),
        "bias": gate_bias(rng, rows, dtype, parts),
        "residual": normal(rng, (tokens, out), dtype) if "residual" in parts else None,
    }
    wide = jnp.float32 if "float32" in parts else None
    return arrays, {"eps": 0.5, "dtype": wide, **gate_options(parts)}


def packed_linear(weight, gpu, **arguments):
    """Run the kernel on the packed weight, or the reference on the plain one."""
    return linear(weight=pack(weight) if gpu else weight, gpu=gpu, **arguments)


def packed_adapted_linear(weight, gpu, **arguments):
    return adapted_linear(weight=pack(weight) if gpu else weight, gpu=gpu, **arguments)


def norm_case(tokens, width, dtype, parts):
    rng = np.random.default_rng(0)
    arrays = {
        "x": inputs(rng, (tokens, width), dtype, parts),
        "weight": norm_weight(rng, width, dtype, parts),
        "residual": normal(rng, (tokens, width), dtype) if "residual" in parts else None,
    }
    return arrays, {"eps": 0.5}


def page_table_case(tokens, *shapes):
    """A sequence that runs past its table's end, one with a page missing, and padding."""
    rng, page_size, rows, half = np.random.default_rng(0), 32, 7, tokens // 2
    slots = np.array([2] * (tokens - half) + [0] * (half // 2) + [-1] * (half - half // 2))
    last = rows * page_size + min(3, tokens - 1)
    positions = np.where(slots == 2, last - (tokens - half), -half) + np.arange(tokens)
    positions = np.where(slots == 0, positions + 20, np.where(slots < 0, -1, positions))
    pages = rng.integers(0, 1000, (3, rows + 1, sum(pieces for pieces, _ in shapes)))
    pages[0, 0] = -1
    mapping = pages[slots, positions // page_size] * page_size + positions[:, None] % page_size
    arrays = {
        "tables": [rng.integers(0, 1000, (3, rows * a * b)) for a, b in shapes],
        "slots": slots,
        "positions": positions,
        "slot_mapping": np.where(slots[:, None] < 0, -1, mapping),
    }
    arrays = jax.tree.map(lambda array: jnp.asarray(array, jnp.int32), arrays)
    return arrays, {"shapes": shapes, "page_size": page_size}


def invariant(operation):
    """Return the operation with a batch-invariant kernel, and its usual reference."""

    def run(gpu, **arguments):
        with batch_invariant(gpu is not None):
            return operation(gpu=gpu, **arguments)

    run.__name__ = f"invariant_{operation.__name__}"
    return run


def token_slots(tokens, ranks):
    """Return a random adapter slot for each token, or -1. The first gets the last adapter."""
    slots = np.random.default_rng(0).integers(-1, len(ranks), tokens, np.int32)
    slots[0] = len(ranks) - 1
    return slots


def adapters_case(tokens, ranks, inputs, outputs, dtype, **windows):
    """Return the second of two layers' adapters, in a LoRA pool with noise where it is unused."""
    columns = 3 * ALIGNMENT + len(outputs) * inputs + sum(outputs)
    shape = (len(ranks), max(ranks) + 1, columns + -columns % ALIGNMENT)
    lora_pool = normal(np.random.default_rng(1), shape, dtype, (inputs * max(ranks)) ** -0.25)
    table = jnp.array([ranks[::-1], ranks], jnp.int32)
    segments = segment(jnp.asarray(token_slots(tokens, ranks)), table, shape[1])
    starts = {name: jnp.array([start], jnp.int32) for name, start in windows.items()}
    return Adapters(lora_pool, segments, jnp.array([3, 1], jnp.int32), inputs, outputs, **starts)


def lora_case(tokens, ranks, width, outputs, dtype, parts):
    """With `a-window` or `b-window`, that matrix covers 3/8 of its side, as when fully sharded."""
    out = outputs[0] if "gated" in parts else sum(outputs)
    arrays, options = linear_case(tokens, width, out, dtype, parts)
    windows = {}
    if "a-window" in parts:
        width, windows = width // 8 * 3, {"first_input": width // 8 * 5}
    if "b-window" in parts:
        outputs, windows = (out // 8 * 3,), {"first_output": out // 8 * 5}
    adapters = adapters_case(tokens, ranks, width, outputs, dtype, **windows)
    if "fp8" in parts:
        arrays["weight"] = weights_in_fp8(arrays["weight"])
    return arrays | {"adapters": adapters}, options


def experts_case(tokens, choices, held, ranks, hidden, width, dtype, parts=""):
    """One expert more is on another device. With `window`, adapters cover 3/8 of `hidden`."""
    rng = np.random.default_rng(0)
    covered, start = hidden, None
    if "window" in parts:
        covered, start = hidden // 8 * 3, jnp.array([hidden // 8 * 5], jnp.int32)
    first = (width,) if "relu2" in parts else (width, width)
    shapes = [(covered, first, start, None), (width, (covered,), None, start)]
    sizes = [count_columns(*shape[:2]) * held // ALIGNMENT for shape in shapes]
    columns = (3 + sum(sizes)) * ALIGNMENT
    lora_pool = normal(
        rng, (len(ranks), max(ranks) + 1, columns), dtype, (hidden * max(ranks)) ** -0.25
    )
    places = jnp.array([[3, 2], [3 + sizes[0], 0]], jnp.int32)
    table = jnp.array([np.roll(ranks, 1) // 2, ranks[::-1], ranks], jnp.int32)
    logits = rng.standard_normal((tokens, held + 1), np.float32)
    logits[:, 1] += 1  # so that it fills several tiles
    arrays = {
        "x": normal(rng, (tokens, hidden), dtype, 3.0),
        "logits": jnp.asarray(logits),
        "weights": (
            normal(rng, (held, sum(first), hidden), dtype, hidden**-0.5),
            normal(rng, (held, hidden, width), dtype, width**-0.5),
        ),
        "adapters": tuple(
            Adapters(lora_pool, None, place, *shape, held)
            for place, shape in zip(places, shapes, strict=True)
        ),
        "owners": Owners(jnp.asarray(token_slots(tokens, ranks)), table),
        "norm": normal(rng, hidden, dtype),
        "residual": normal(rng, (tokens, hidden), dtype, 0.1),
        "biases": expert_biases(rng, held, width, hidden, dtype, parts),
    }
    if "fp8" in parts:
        arrays["weights"] = tuple(map(weights_in_fp8, arrays["weights"]))
    routing = Routing(choices, held, "sigmoid", "gates-input" in parts)
    return arrays, {"routing": routing, "gate": activation(parts)}


def routing_case(tokens, experts, choices, groups, chosen_groups):
    """Return a router's inputs, with a bias that is as large as the scores and often negative."""
    rng = np.random.default_rng(0)
    arrays = {"logits": normal(rng, (tokens, experts), "float32", 2.0)}
    arrays["choice_bias"] = normal(rng, experts, "float32", 0.5) - 1
    routing = Routing(choices, experts, "sigmoid", False, groups, chosen_groups, True, 2.5)
    return arrays, {"routing": routing}


def scaled_routing_case(tokens, experts, choices):
    rng = np.random.default_rng(0)
    arrays = {"logits": normal(rng, (tokens, experts), "float32", 9.0)}
    arrays["expert_scales"] = normal(rng, experts, "float32")
    return arrays, {"routing": Routing(choices, experts, "chosen_softmax", False, logit_scale=0.2)}


def biased_routes(logits, routing, gpu, **arrays):
    positions = jnp.zeros(len(logits), jnp.int32)
    routes = route(logits, positions, routing, None, gpu=gpu, **arrays)
    return routes.experts, routes.routing_weights


def routed_experts(logits, routing, gpu, **arrays):
    first, positions = jnp.ones(1, jnp.int32), jnp.zeros(len(logits), jnp.int32)
    routes = route(logits, positions, routing, first, gpu=gpu)
    return adapted_experts(**arrays, routes=routes, gpu=gpu, eps=0.5)


def weights_in_fp8(weight):
    """Quantize a weight but not its inputs, whose rounding would hide small errors."""
    return Fp8(*quantize_rows(weight), rounds_inputs=False)


def embedding_case(tokens, ranks, vocabulary, hidden, dtype):
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, vocabulary + 9, tokens, np.int32)
    rows[0] = vocabulary - 1
    arrays = {
        "y": normal(rng, (tokens, hidden), dtype, 0.02),
        "rows": jnp.asarray(rows),
        "adapters": adapters_case(tokens, ranks, vocabulary, (hidden,), dtype),
    }
    return arrays, {}


def in_fp8(arrays):
    """Quantize the cache, so that its largest values saturate and its smallest are subnormal."""
    scales = np.float32([0.0173, 0.0057])
    cache = np.asarray(arrays["cache"], np.float32) / scales[:, None, None]
    cache = cache.clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)
    return arrays | {"cache": jnp.asarray(cache), "cache_scales": jnp.asarray(scales)}


def rope_case(tokens, heads, kv_heads, dim, dtype, parts, page_size=16):
    rng = np.random.default_rng(0)
    pages = tokens // page_size + 3
    angles = rng.uniform(0, 7, (tokens, dim * 3 // 8 if "partial" in parts else dim // 2))
    angles = angles.astype(np.float32)
    cos_sin = 1.1 * jnp.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    slot_mapping = rng.permutation(pages * page_size)[:tokens].astype(np.int32)
    slot_mapping[1::5] = -1
    held = "q" if "only-q" in parts.split() else "qk" if "only-qk" in parts.split() else "qkv"
    arrays = {
        "qkv": inputs(rng, (tokens, heads + (len(held) - 1) * kv_heads, dim), dtype, parts, 1.0),
        "cos_sin": None if "nope" in parts else cos_sin,
        "cache": normal(rng, (pages, kv_heads, 2, page_size, dim), dtype),
        "slot_mapping": jnp.asarray(slot_mapping),
        "query_norm": norm_weight(rng, dim, dtype, parts),
        "key_norm": norm_weight(rng, dim, dtype, parts),
    }
    options = {"eps": 0.5, "interleaved": "interleaved" in parts, "unit_norm": "unit" in parts}
    options |= {"parts": held, "value_norm": "values" in parts}
    if "temperature" in parts:
        arrays["positions"] = jnp.asarray(np.where(slot_mapping < 0, -1, slot_mapping + 2))
        options["temperature"] = (0.3, 3)
    return in_fp8(arrays) if "fp8" in parts else arrays, options


def image_ends(tokens):
    """Return the last position that each token sees: 2 of text, images of 5 and 90, then text."""
    ends = np.arange(tokens)
    ends[2:7], ends[7:97] = 6, 96
    return np.minimum(ends, tokens - 1)


def attention_case(runs, tokens, heads, kv_heads, dim, dtype, parts="", window=None, page_size=16):
    """`runs` holds (tokens already cached, new tokens) for each sequence. A third number says how
    many first tokens lie in the pages of the sequence before.

    With `images`, a token sees to the end of its image, as `image_ends` places them.
    """
    rng, common = np.random.default_rng(0), [sum(run[2:]) for run in runs]
    runs = [run[:2] for run in runs]
    needed = [-(-(cached + new) // page_size) for cached, new in runs]
    spare, *others = rng.permutation(sum(needed) + 1)
    free = iter(others)
    cache = rng.standard_normal((sum(needed) + 1, kv_heads, 2, page_size, dim), np.float32)
    cache[spare, :, 0] = np.nan
    table = rng.integers(0, len(cache), (len(runs) + 1, max(needed)), np.int32)
    slots, positions = np.full((2, tokens), -1, np.int32)
    horizons = np.full(tokens, 5, np.int32)
    at, owners, before = 0, rng.permutation(len(table))[:-1], 0
    for slot, (cached, new), count, shared in zip(owners, runs, needed, common, strict=True):
        table[slot, :count] = [next(free) for _ in range(count)]
        table[slot, : shared // page_size] = table[before, : shared // page_size]
        before = slot
        # What a page's last owner left behind must not matter.
        cache[table[slot, count - 1], :, 0, (cached + new - 1) % page_size + 1 :] = np.nan
        slots[at : at + new], positions[at : at + new] = slot, range(cached, cached + new)
        horizons[at : at + new] = cached + image_ends(new)
        at += new
    # Nor must what its next owner writes on a page that the window has left.
    for slot, (cached, _) in zip(owners, runs, strict=True) if window else ():
        table[
            slot, : AttentionWindow(window, "chunked" in parts).first_visible(cached) // page_size
        ] = spare
    arrays = {
        "queries": normal(rng, (tokens, heads, dim), dtype, 2.0),
        "cache": jnp.asarray(cache.astype(jnp.dtype(dtype))),
        "batch": RaggedBatch(*map(jnp.asarray, (slots, positions, table)), None),
    }
    if "images" in parts:
        arrays["batch"] = arrays["batch"]._replace(horizons=jnp.asarray(horizons))
    if "sinks" in parts:  # from one that takes a little of a long context's weight, to most of it
        arrays["sinks"] = jnp.asarray(rng.permutation(np.linspace(3, 9, heads, dtype=np.float32)))
    options = {"scale": dim**-0.5, "window": window, "chunked": "chunked" in parts}
    options["runs"] = Runs(owners, *np.array(runs).T, np.array(common) // page_size * page_size)
    return in_fp8(arrays) if "fp8" in parts else arrays, options


def with_schedule(batch, queries, cache, gpu, runs, window=None, chunked=False, **changes):
    """Return the batch with a schedule, whose format takes `changes`. Arrays may be abstract."""
    tokens, heads, dim = queries.shape
    _, kv_heads, _, page_size, _ = cache.shape
    shape = Heads(kv_heads, heads // kv_heads, dim, queries.dtype.itemsize, cache.dtype == "uint8")
    slots, width = batch.page_table.shape
    sizes = {"max_sequences": slots, "max_length": width * page_size, "page_size": page_size}
    form = schedule_format(tokens, shape, gpu, invariant=batch_invariant.value, **sizes)
    form = replace(form, **changes)
    words = plan_attention(form, runs, Sight(window, chunked, 89 * (batch.horizons is not None)))
    return batch._replace(schedule=Schedule.of(words, form))


def planned_attention(queries, cache, batch, *, gpu, runs=NO_RUNS, **options):
    if gpu is not None:
        sight = options.get("window"), options.get("chunked", False)
        batch = with_schedule(batch, queries, cache, gpu, runs, *sight)
    return paged_attention(queries, cache, batch, gpu=gpu, **options)


def tower_case(tiles, patches, heads, dim, dtype):
    rng, shape = np.random.default_rng(0), (tiles, patches, heads, dim)
    return {name: normal(rng, shape, dtype) for name in "qkv"}, {"scale": 2 * dim**-0.5}


def packed_tower_case(lengths, heads, dim, dtype):
    arrays, options = tower_case(1, sum(lengths), heads, dim, dtype)
    ends = np.cumsum(lengths)
    bounds = np.stack([ends - lengths, ends], axis=1).repeat(lengths, axis=0).astype(np.int32)
    return {name: x[0] for name, x in arrays.items()} | {"bounds": jnp.asarray(bounds)}, options


def check_non_finite_patches(run):
    """Spoils a value of one segment and a key of another. Their neighbours must not change."""
    arrays, options = packed_tower_case([5, 20, 70, 9, 30], 1, 24, "float32")
    clean = np.asarray(run(arrays, options))
    arrays["v"], arrays["k"] = arrays["v"].at[5].set(np.inf), arrays["k"].at[95].set(np.nan)
    spoiled, is_hit = np.asarray(run(arrays, options)), np.zeros(134, bool)
    is_hit[5:25] = is_hit[95:104] = True
    assert not np.isfinite(spoiled[is_hit]).any()
    np.testing.assert_array_equal(spoiled[~is_hit], clean[~is_hit])


def check_non_finite_tokens(dtype, parts, run, gpu):
    """Spoils one element of a token in each of three sequences, and writes and reads the cache."""
    runs = [(20, 1), (20, 1), (3, 1), (70, 20), (0, 20)]
    arrays, options = attention_case(runs, 48, 4, 2, 32, dtype, parts)
    batch, scales = arrays["batch"], arrays.get("cache_scales")
    slot_mapping = batch.page_table[batch.slots, batch.positions // 16] * 16 + batch.positions % 16
    qkv = np.array(normal(np.random.default_rng(1), (48, 8, 32), dtype))
    qkv[0, 5, 7], qkv[1, 7, 30], qkv[10, 7, 0] = np.nan, -np.inf, np.nan  # a key, then two values

    options |= {"cache_scales": scales, "dtype": dtype}

    def attend(qkv, cache, slot_mapping):
        queries, cache = rotate_and_cache(
            qkv, None, cache, slot_mapping, gpu=gpu, cache_scales=scales
        )
        return planned_attention(queries, cache, batch, gpu=gpu, **options)

    out = run(attend)(
        jnp.asarray(qkv), arrays["cache"], jnp.where(batch.slots < 0, -1, slot_mapping)
    )
    expected = np.zeros(out.shape, bool)
    expected[[0, 1, *range(10, 23)], 2:] = True
    np.testing.assert_array_equal(~np.isfinite(np.asarray(out, np.float32)), expected)


def sampling_settings(rows, temperature=1.0, min_p=0.0, top_p=1.0, top_k=0):
    keys = np.random.default_rng(0).integers(0, 2**32, (2, rows), np.uint32)
    floats = [np.resize(np.float32(field), rows) for field in (temperature, min_p, top_p)]
    return Sampling(*map(jnp.asarray, (*floats, np.resize(np.int32(top_k), rows), *keys)))


def sampling_case(rows, vocabulary):
    """Return every mix of sampling settings, on flat, peaked, tied and partly masked rows."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, vocabulary), np.float32)
    logits *= rng.choice([0.1, 2.0, 8.0], (rows, 1)).astype(np.float32)
    logits[::7] = logits[::7].round()
    logits[::11, 3:] = -np.inf
    settings = sampling_settings(
        rows,
        temperature=rng.choice([0.0, 1e-4, 0.7, 1.0, 2.0], rows),
        min_p=rng.choice([0.0, 0.0, 0.05], rows),
        top_p=rng.choice([1.0, 0.95, 0.3, 1e-9], rows),
        top_k=rng.choice([0, 0, 1, 5, 50, vocabulary - 1], rows),
    )
    if rows > 4:
        logits[1, 5], logits[2, -1], logits[3] = np.nan, np.inf, -np.inf
    return {"logits": jnp.asarray(logits), "settings": settings}, {}
