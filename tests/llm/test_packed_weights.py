"""Small steps read the packed copy, which must always be of the weights in force."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import jax
import numpy as np
import pytest

from jaxllm import LLM, ConfigError, GenerationError, LoRARequest, RequestError
from jaxllm.config.gpus import GPUS
from jaxllm.models.decoder import Model
from jaxllm.runtime.devices.absent import abstract_layout, target_of
from jaxllm.runtime.devices.allocator import Memory, measure
from jaxllm.runtime.planning.fitting import DoesNotFitError, plan_memory
from pallas_kernels.packed import MAX_TOKENS
from tests.conftest import ON_GPU, gpu_or_slow
from tests.layouts import config_of, layout_of
from tests.matching import random_prompt, scored
from tests.runtime.test_gpu_programs import LLAMA_8B
from tests.runtime.test_on_a_mesh import held_bytes
from tests.tiny_adapters import assert_as_close_as_peft, write_adapter
from tests.tiny_models import reference_model

OPTIONS = {"dtype": "bfloat16", "max_model_len": 64, "num_gpu_blocks_override": 8}


def logprobs(llm):
    """A prompt too long for the packed copy, and then single tokens."""
    [output] = llm.generate(random_prompt(40), scored(6))
    return values(output)


def values(output):
    return [[each.logprob for each in top.values()] for top in output.outputs[0].logprobs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"),
    [("gemma3_text", {"pipeline_parallel_size": 2}), ("maverick", {"tensor_parallel_size": 3})],
)
def test_answers_are_those_of_the_plain_weights(tiny, family, mesh):
    with LLM(tiny(family), **OPTIONS | mesh) as plain:
        expected = logprobs(plain)
    with LLM(tiny(family), packed_weights="on", **OPTIONS | mesh) as packed:
        np.testing.assert_allclose(logprobs(packed), expected, atol=0.02)


@pytest.fixture(scope="module")
def update(tiny):
    """Other weights, and the answer that they give."""

    def other(model):
        for name, weight in model.named_parameters():
            weight *= -1 if "down_proj" in name or "lm_head" in name else 1

    folder = tiny(edit=other)
    # On a GPU, the kernels for the two forms round differently.
    with LLM(folder, packed_weights="on" if ON_GPU else "off", **OPTIONS) as fresh:
        expected = logprobs(fresh)
    return {k: v.numpy() for k, v in reference_model(folder).state_dict().items()}, expected


@contextmanager
def no_room_for(function):
    with (
        patch(
            f"jaxllm.runtime.device_memory.{function}",
            side_effect=RuntimeError("RESOURCE_EXHAUSTED"),
        ),
        pytest.raises(RequestError, match="ran out of memory"),
    ):
        yield


def holds_a_copy():
    return any(array.dtype == np.int16 for array in jax.live_arrays())


@gpu_or_slow
def test_the_copy_is_counted_follows_updates_and_is_given_back_in_sleep(tiny, update):
    arrays, expected = update
    options, folder, before = OPTIONS | {"packed_weights": "on"}, tiny(), held_bytes()
    layout = layout_of(folder, **options)
    _, [shares] = plan_memory(config_of(folder, **options), layout, Model(layout), measure(layout))
    with LLM(folder, **options) as llm:
        held = shares.weights + shares.packed_weights + shares.kv_cache + shares.state
        assert shares.packed_weights
        assert held_bytes() - before == {0: held}
        logprobs(llm)
        llm.update_weights(arrays)
        np.testing.assert_allclose(logprobs(llm), expected, atol=0.02)
        llm.sleep(level=1)
        assert not holds_a_copy()
        llm.wake_up()
        assert holds_a_copy()
        np.testing.assert_allclose(logprobs(llm), expected, atol=0.02)
        llm.sleep(level=2)
        assert not holds_a_copy()
        llm.wake_up(tags=["kv_cache"])
        llm.update_weights(arrays)
        with no_room_for("packed_copy"):
            llm.wake_up(tags=["weights"])
        with pytest.raises(GenerationError, match="no room on waking"):
            logprobs(llm)
        llm.wake_up(tags=["weights"])
        np.testing.assert_allclose(logprobs(llm), expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("cure", ["wake_up", "update_weights"])
def test_every_stage_has_an_update_after_which_the_cache_found_no_room(tiny, update, cure):
    arrays, expected = update
    with LLM(tiny(), packed_weights="on", pipeline_parallel_size=2, **OPTIONS) as llm:
        with no_room_for("zeros_for_abstract"):
            llm.update_weights(arrays)
        assert not holds_a_copy()
        with pytest.raises(GenerationError, match="no room after an update"):
            logprobs(llm)
        llm.wake_up() if cure == "wake_up" else llm.update_weights(arrays)
        np.testing.assert_allclose(logprobs(llm), expected, atol=0.02)


@gpu_or_slow
def test_adapters_and_a_draft_model_run_beside_the_copy(tiny, tmp_path):
    adapters = [None, LoRARequest("a", 1, str(write_adapter(tmp_path, tiny())))]
    draft = {"model": str(tiny()), "num_speculative_tokens": 2}

    def answers(packed_weights):
        """Always with guesses: in bfloat16, a step of another size rounds differently."""
        options = OPTIONS | {"speculative_config": draft, "packed_weights": packed_weights}
        with LLM(tiny(), enable_lora=True, **options) as llm:
            return [llm.generate(random_prompt(40), scored(6), lora_request=a)[0] for a in adapters]

    packed = answers("on")
    assert_as_close_as_peft(packed, tiny(), adapters, "bfloat16")
    if not ON_GPU:  # there the copy has a kernel of its own, which sums in another order
        plain = answers("off")
        np.testing.assert_allclose([*map(values, packed)], [*map(values, plain)], atol=0.02)


@pytest.mark.parametrize(
    ("gpu", "length", "helps"),
    [("l4", 2048, True), ("l4", 131072, False)],
)
def test_dropping_the_copy_is_advised_where_that_is_enough(tmp_path, gpu, length, helps):
    shape = {"num_hidden_layers": 32, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | shape))
    config = config_of(tmp_path, packed_weights="on", max_model_len=length)
    layout, total = abstract_layout(config, target_of(GPUS[gpu])), GPUS[gpu].memory_bytes
    with pytest.raises(DoesNotFitError) as caught:
        plan_memory(config, layout, Model(layout), Memory(total, total))
    assert ("--packed-weights off" in caught.value.suggestions) == helps


@pytest.mark.parametrize(
    ("gpu", "options", "packs"),
    [
        ("h100", {}, True),
        ("a100-40gb", {}, False),
        ("a100-40gb", {"packed_weights": "on"}, True),
        ("h100", {"batch_invariant": True}, False),
        ("h100", {"dtype": "float16"}, False),
    ],
)
def test_auto_packs_where_that_takes_under_a_quarter_of_the_cache(tmp_path, gpu, options, packs):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 32}))
    config = config_of(tmp_path, **{"packed_weights": "auto"} | options)
    layout, total = abstract_layout(config, target_of(GPUS[gpu])), GPUS[gpu].memory_bytes
    capacity, [shares] = plan_memory(config, layout, Model(layout), Memory(total, total))
    assert capacity.packed_weights == packs
    multiplied = shares.weights - 2 * 128256 * 4096
    in_cache = shares.kv_cache * capacity.tail_pages / capacity.num_pages
    assert shares.packed_weights + in_cache == pytest.approx(packs * 0.75 * multiplied, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "lies_in_cache"),
    [
        ({}, True),
        ({"num_gpu_blocks_override": 4096}, False),
        ({"max_num_batched_tokens": MAX_TOKENS}, False),
    ],
)
def test_only_the_heads_copy_costs_tokens_if_the_layers_can_give_way(
    tmp_path, options, lies_in_cache
):
    shape = {"num_hidden_layers": 32, "max_position_embeddings": 65536}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | shape))
    config = config_of(tmp_path, packed_weights="on", max_model_len=65536, **options)
    layout, total = abstract_layout(config, target_of(GPUS["h100"])), GPUS["h100"].memory_bytes
    capacity, [shares] = plan_memory(config, layout, Model(layout), Memory(total, total - 2**29))
    assert bool(capacity.tail_pages) == lies_in_cache
    if lies_in_cache:
        assert shares.packed_weights == pytest.approx(1.5 * 128256 * 4096, rel=1e-3)
        assert capacity.num_tokens >= 439_300
    else:
        assert shares.packed_weights > 10 * 2**30


def test_it_is_refused_where_it_cannot_work(tiny):
    with pytest.raises(ConfigError, match="needs bfloat16, and this runs in float16"):
        LLM(tiny(), packed_weights="on", dtype="float16")
    with pytest.raises(ConfigError, match="one form of the weights"):
        LLM(tiny(), packed_weights="on", batch_invariant=True)
