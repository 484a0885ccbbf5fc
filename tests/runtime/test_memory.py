"""Sharing out a GPU's memory, with Llama-3.1-8B's shapes and made-up measurements."""

import re
from dataclasses import replace

import pytest

from jaxllm import LLM, ConfigError
from jaxllm.layers.groups import group_layers
from jaxllm.models.decoder import Model
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.devices.layouts import choose_layout
from jaxllm.runtime.planning.budget import GIB
from jaxllm.runtime.planning.fitting import fit
from jaxllm.runtime.planning.limits import batch_limits
from jaxllm.types.window import AttentionWindow
from pallas_kernels.target import Gpu
from tests.layouts import config_of

WEIGHT_BYTES, PAGE_BYTES = 2 * 8_030_261_248, 16 * 131072


@pytest.fixture
def capacity(configs):
    def capacity(total, free=None, **options):
        config = config_of(configs / "llama-3.1-8b", dtype="bfloat16", **options)
        layout = replace(choose_layout(config), gpu=Gpu(90, 132))
        return fit(config, layout, Model(layout), Memory(total * GIB, (free or total) * GIB))

    return capacity


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_the_cache_takes_most_of_what_the_share_leaves(capacity, share):
    used = (
        WEIGHT_BYTES
        + capacity(80, gpu_memory_utilization=share, packed_weights="off").num_pages * PAGE_BYTES
    )
    assert 2 * GIB < share * 80 * GIB - used < 4.5 * GIB


def test_a_gpu_that_is_partly_in_use_gives_what_is_free_and_says_so(capacity, caplog):
    assert WEIGHT_BYTES + capacity(80, free=40).num_pages * PAGE_BYTES < 38 * GIB
    assert "only 40.0 GiB are free" in caplog.text
    with pytest.raises(ConfigError, match="Close other models"):
        capacity(80, free=5)


def test_a_model_too_large_is_refused_with_the_numbers(capacity):
    with pytest.raises(ConfigError, match=r"15\.0 GiB for weights.*--tensor-parallel-size"):
        capacity(16)


def test_a_context_too_long_names_one_that_fits(capacity):
    with pytest.raises(ConfigError, match="one request of 131072") as refusal:
        capacity(24)
    length = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    assert capacity(24, max_model_len=length).num_pages * 16 >= length > 30_000


def test_more_pages_than_fit_are_refused(capacity):
    with pytest.raises(ConfigError, match="--num-gpu-blocks-override is 100000"):
        capacity(80, num_gpu_blocks_override=100_000)


@pytest.mark.parametrize(
    ("pattern", "length", "expected"),
    [
        ("LLLF" * 12, 8192, ["F" * 48]),  # the span holds the longest request
        ("LLLF" * 12, 2**20, ["F" * 12, *["L" * 12] * 3]),
        ("L" * 32, 32768, ["L" * 32]),
        ("LLLLLF" * 10 + "LL", 2**20, ["F" * 10, *["L" * 10] * 5, "LL"]),
        ("F" * 30 + "L", 32768, ["F" * 31]),  # padding would waste more than the span saves
    ],
)
def test_layers_form_groups_that_waste_little(tiny, pattern, length, expected):
    model = config_of(tiny()).model
    full = model.layers[0]
    local = replace(full, self_attn=replace(full.self_attn, window=AttentionWindow(8192)))
    model = replace(model, layers=tuple(map({"F": full, "L": local}.get, pattern)))
    groups = group_layers(model, length)
    assert [("L" if span else "F") * len(layers) for span, layers, _ in groups] == expected
    assert sorted(layer for group in groups for layer in group.layers) == [*range(len(pattern))]
    assert all(pattern[layer] == "L" for span, layers, _ in groups if span for layer in layers)


def test_a_pool_smaller_than_one_request_is_refused_at_the_start(tiny):
    with pytest.raises(ConfigError, match=r"(?s)128 tokens.*256.*--max-model-len 128"):
        LLM(tiny(), num_gpu_blocks_override=8)


def test_the_automatic_length_is_the_longest_that_fits(capacity):
    assert capacity(80, max_model_len=-1).max_model_len == 131072
    length = capacity(24, max_model_len=-1).max_model_len
    assert capacity(24, max_model_len=length).num_pages * 16 >= length > 30_000
    with pytest.raises(ConfigError, match="too few for one request"):
        capacity(24, max_model_len=length + 16)
    with pytest.raises(ConfigError, match="does not fit"):
        capacity(16, max_model_len=-1)


@pytest.mark.parametrize(
    ("capability", "layers", "quick"), [(90, 8, True), (90, 32, False), (89, 8, False)]
)
def test_steps_are_quick_only_for_a_small_model_on_a_fast_gpu(configs, capability, layers, quick):
    overrides = {"num_hidden_layers": layers}
    config = config_of(configs / "llama-3.1-8b", dtype="bfloat16", hf_overrides=overrides)
    layout = replace(choose_layout(config), gpu=Gpu(capability, 132))
    capacity = fit(config, layout, Model(layout), Memory(80 * GIB, 80 * GIB))
    assert bool(capacity.quick_tokens) == quick


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("llama-3.1-8b", 200, 230), ("llama-3.2-1b", 280, 330), ("qwen3-30b-a3b-fp8", 2000, 2500)],
)
def test_a_steps_least_cost_follows_the_weights_that_it_reads(configs, name, low, high):
    config = config_of(configs / name, dtype="bfloat16")
    layout, memory = choose_layout(config), Memory(80 * GIB, 80 * GIB)
    assert batch_limits(config, [layout], memory).step_costs is None
    costs = batch_limits(config, [replace(layout, gpu=Gpu(90, 132))], memory).step_costs
    assert low < costs.least_tokens < high
