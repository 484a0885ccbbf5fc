"""What the devices send each other, and what each holds."""

import gc
import json
from collections import Counter
from math import prod

import jax
import pytest

from jaxllm import LLM
from jaxllm.models.decoder import Model
from jaxllm.runtime.compile.inspection import inspect
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.planning.budget import GIB
from jaxllm.runtime.planning.fitting import plan_memory
from jaxllm.types.step import Capacity
from tests.gpu_targets import programs_for
from tests.layouts import config_of, layout_of

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

LAYERS, HIDDEN, MLP, VOCABULARY, HEADS, KV_HEADS, DIM = 3, 320, 448, 576, 16, 8, 16
TOKENS, ROWS, RANK = 48, 4, 16
LIMITS = {"max_num_batched_tokens": TOKENS, "max_num_seqs": ROWS, "max_model_len": 64}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}


@pytest.fixture
def folder(tmp_path):
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "vocab_size": VOCABULARY,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": DIM,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture(params=["cpu", pytest.param("a100", marks=pytest.mark.slow)])
def collectives(request, folder):
    """A compiled program's collectives, counted by their kind and their number of elements."""
    on_gpu = request.param != "cpu"
    if on_gpu:
        pytest.importorskip("triton", reason="Triton is for Linux only")

    def count(name, devices, **options):
        if on_gpu:
            programs = programs_for(folder, 80, devices, **LIMITS, **options)
        else:
            layout = layout_of(folder, tensor_parallel_size=devices, **LIMITS, **options)
            limits = {"max_num_seqs": ROWS, "max_num_batched_tokens": TOKENS}
            capacity = Capacity(num_pages=8, page_size=16, **limits)
            programs = Programs(Model(layout), layout, capacity, 64)
        compiled = programs.trace(name).lower().compile(xla_options(on_gpu))
        return Counter((kind, prod(shape)) for kind, shape in inspect(compiled).collectives)

    return count


# Two for each layer, and one for the embedding.
RESIDUAL_SUMS = Counter({("all-reduce", TOKENS * HIDDEN): 2 * LAYERS + 1})


@pytest.mark.parametrize(("name", "devices"), [("forward", 8), ("forward_lora", 3)])
def test_a_layer_costs_two_all_reduces_and_nothing_is_gathered(collectives, name, devices):
    assert collectives(f"{name}_{TOKENS}", devices, **LORA) == RESIDUAL_SUMS


def test_fully_sharded_adapters_add_only_sums_of_their_rank(collectives):
    found = collectives(f"forward_lora_{TOKENS}", 8, fully_sharded_loras=True, **LORA)
    assert found == RESIDUAL_SUMS + Counter(
        {
            ("all-reduce", 3 * TOKENS * RANK): LAYERS,  # q, k and v
            ("all-reduce", 2 * TOKENS * RANK): LAYERS,  # gate and up
            ("all-reduce", TOKENS * RANK): 2 * LAYERS + 1,  # o, down and the embedding
        }
    )


def test_the_head_gathers_only_logits_and_an_adapter_loads_with_no_collective(collectives):
    assert collectives(f"sample_lora_{ROWS}", 4, **LORA) == {("all-gather", ROWS * VOCABULARY): 1}
    assert not collectives("set_adapter", 4, fully_sharded_loras=True, **LORA)


def held_bytes():
    gc.collect()
    shards = {
        (shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    held = Counter()
    for (device, _), size in shards.items():
        held[device] += size
    return held


@pytest.mark.parametrize(
    ("devices", "fully_sharded"),
    [pytest.param(1, False, marks=pytest.mark.slow), (4, False), (8, True)],
)
def test_each_device_holds_its_shard_and_no_more(folder, devices, fully_sharded):
    options = LIMITS | LORA | {"tensor_parallel_size": devices, "num_gpu_blocks_override": 10}
    options |= {"fully_sharded_loras": fully_sharded, "skip_tokenizer_init": True}
    before = held_bytes()
    with LLM(folder, load_format="dummy", **options):
        held = held_bytes() - before

    # The other side of each matrix: q, k, v, o, gate, up and down, then the embedding and the head.
    widths = [HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, HEADS * DIM, MLP, MLP, MLP] * LAYERS
    widths += [VOCABULARY] * 2
    weights = 4 * (sum(widths) * HIDDEN // devices + (2 * LAYERS + 1) * HIDDEN)
    cache = 4 * LAYERS * 10 * 16 * 2 * KV_HEADS * DIM // devices
    columns = sum(widths) / devices + len(widths) * HIDDEN / (devices if fully_sharded else 1)
    alignment = 64 * (4 * LAYERS + 2)

    layout = layout_of(folder, **options)
    _, [shares] = plan_memory(config_of(folder, **options), layout, Model(layout), Memory(GIB, GIB))
    assert (shares.weights, shares.kv_cache) == (weights, cache)
    assert columns <= shares.adapters / (4 * 2 * RANK) < columns + alignment
    assert held == dict.fromkeys(range(devices), weights + cache + shares.adapters + shares.state)
