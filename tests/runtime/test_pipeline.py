"""Stages of a pipeline on simulated devices, against transformers."""

import json
import random
import shutil
from collections import Counter
from itertools import combinations, pairwise

import jax
import numpy as np
import pytest
from PIL import Image

from jaxllm import LLM, ConfigError, RequestError, SamplingParams
from jaxllm.checkpoints.safetensors import StoredTensor
from jaxllm.layers.groups import count_arrays, group_layers, stage_layers, within
from jaxllm.lora.request import LoRARequest
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import bytes_per_device
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.planning.balance import balance, split_evenly
from jaxllm.runtime.planning.budget import GIB
from jaxllm.runtime.planning.fitting import plan_memory
from tests.layouts import config_of, layout_of
from tests.llm.training import answer, compiling_nothing, tensors_of, trained
from tests.matching import assert_matches, random_prompt, scored
from tests.models.test_images import Scene
from tests.runtime.test_on_a_mesh import held_bytes
from tests.tiny_adapters import LINEARS, reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128, "block_size": 4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("stages", "size"), [slow(2, 1), slow(2, 2)])
def test_a_pipeline_runs_a_model_with_a_tower_and_no_architectures(
    tiny, tmp_path, monkeypatch, stages, size
):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    assert "architectures" not in json.loads((folder / "config.json").read_text())["text_config"]
    pixels = np.random.default_rng(0).integers(0, 256, (31, 40, 3), np.uint8)
    Image.fromarray(pixels).save(picture := tmp_path / "a.png")
    scene, read, reads = Scene("gemma3", folder, {"A": picture}), StoredTensor._read_into, []
    monkeypatch.setattr(StoredTensor, "_read_into", lambda *a: reads.append(a[0].name) or read(*a))
    with scene.engine(pipeline_parallel_size=stages, tensor_parallel_size=size) as llm:
        scene.check(llm, ("Only words, and more of them than a window.", ""), ("See @ here", "A"))
    counts = Counter(name for name in reads if ".layers." in name and "vision" not in name)
    assert len(counts) == 3 * 13 and max(counts.values()) == size  # by the devices of one stage
    assert [count for name, count in counts.items() if "o_proj" in name] == [size] * 3


@pytest.mark.parametrize("stages", [slow(2), slow(4)])
def test_a_tied_head_works_on_the_last_stage(tiny, stages):
    folder = tiny(tie_word_embeddings=True, num_hidden_layers=4)
    assert "lm_head.weight" not in tensors_of(folder)
    with LLM(folder, pipeline_parallel_size=stages, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(20), scored(8, prompt_logprobs=1))
    assert_matches(output, reference_model(folder))


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3])
def test_uneven_stages_keep_each_layers_window_and_rope(tiny, stages):
    folder, prompts = tiny("gemma3_text", num_hidden_layers=7), map(random_prompt, (40, 9, 23))
    with LLM(folder, pipeline_parallel_size=stages, **LIMITS) as llm:
        outputs = llm.generate(list(prompts), scored(12))
        outputs += llm.generate(random_prompt(40), scored(12))
    assert outputs[-1].num_cached_tokens == 36
    for output in outputs:
        assert_matches(output, reference_model(folder))


def test_more_stages_than_layers_are_refused(tiny):
    with pytest.raises(ConfigError, match=r"--pipeline-parallel-size is 8.*only 7 layers"):
        LLM(tiny("gemma3_text", num_hidden_layers=7), pipeline_parallel_size=8)


def test_too_few_devices_names_both_flags_and_their_product(tiny):
    with pytest.raises(ConfigError, match="size times --pipeline-parallel-size is 10, but"):
        LLM(tiny(), pipeline_parallel_size=2, tensor_parallel_size=5)


@pytest.mark.slow
def test_seeded_samples_and_grammars_are_those_of_one_device(tiny):
    kinds = [{}, {"presence_penalty": 1.5}, {"structured_outputs": {"regex": "[a-z]{20}"}}]
    params = [
        SamplingParams(n=4, seed=7, temperature=1, max_tokens=16, ignore_eos=True, **kind)
        for kind in kinds
    ]

    def samples(stages):
        with LLM(tiny(), pipeline_parallel_size=stages, **LIMITS) as llm:
            outputs = llm.generate([random_prompt(10)] * len(params), params)
        return [tuple(each.token_ids) for output in outputs for each in output.outputs]

    piped = samples(2)
    assert len(set(piped[:4])) == 4
    assert piped == samples(1)


@pytest.mark.slow
def test_a_pipeline_applies_an_adapter_to_embedding_layers_and_head(tiny, tmp_path):
    modules = [*LINEARS, "embed_tokens", "lm_head"]
    folder = write_adapter(tmp_path, tiny(), r=20, target_modules=modules)
    options = {"enable_lora": True, "max_lora_rank": 24, "fully_sharded_loras": True}
    with LLM(tiny(), pipeline_parallel_size=2, tensor_parallel_size=3, **options | LIMITS) as llm:
        adapters = [LoRARequest("a", 1, str(folder)), None]
        adapted, plain = llm.generate([random_prompt(20)] * 2, scored(8), lora_request=adapters)
    assert_matches(adapted, reference_with_adapter(tiny(), folder))
    assert_matches(plain, reference_model(tiny()))


@pytest.mark.slow
def test_an_update_and_a_sleep_reach_every_stage(tiny):
    before, after = (tiny(tie_word_embeddings=True, edit=edit) for edit in (None, trained))
    with LLM(after, pipeline_parallel_size=2, **LIMITS) as llm:
        expected = answer(llm)
    with LLM(before, pipeline_parallel_size=2, **LIMITS) as llm:
        assert answer(llm) != expected
        llm.sleep(level=2)
        llm.wake_up()
        arrays = tensors_of(after)
        last = {"model.norm.weight": arrays.pop("model.norm.weight")}
        with compiling_nothing():
            llm.update_weights(arrays)
        with pytest.raises((RequestError, RuntimeError), match=r"lacks 'model\.norm\.weight'"):
            answer(llm)
        llm.update_weights(last)
        llm.sleep()
        llm.wake_up()
        assert answer(llm) == expected


def test_a_stage_holds_only_its_own_layers_and_their_pages(tiny):
    folder = tiny(num_hidden_layers=5)
    options = LIMITS | {"num_gpu_blocks_override": 40, "skip_tokenizer_init": True}
    options |= {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
    before = held_bytes()
    with LLM(folder, **options):
        held = held_bytes() - before
    layout = layout_of(folder, **options)
    capacity, shares = plan_memory(
        config_of(folder, **options), layout, Model(layout), Memory(GIB, GIB)
    )
    layers = list(map(len, stage_layers(capacity.stage_starts, 5)))
    assert sorted(layers) == [2, 3]
    assert sum(each.weights for each in shares) == bytes_per_device(Model(layout))
    assert [each.kv_cache for each in shares] == [n * 40 * 4 * 2 * 24 * 4 for n in layers]
    totals = [each.weights + each.kv_cache + each.state for each in shares]
    assert held == {device: totals[device // 2] for device in range(4)}


def test_the_stages_with_the_tables_get_fewer_layers(configs):
    model = Model(layout_of(configs / "llama-3.1-8b"))  # a table weighs 2.4 layers
    assert list(map(len, stage_layers(balance(model, 4), 32))) == [7, 9, 9, 7]


def test_no_other_split_has_a_lighter_heaviest_stage():
    rng = random.Random(0)
    for _ in range(200):
        sizes = rng.choices([1, 2, 3, 30], k=rng.randint(1, 9))
        parts = rng.randint(1, len(sizes))
        splits = [(0, *cuts) for cuts in combinations(range(1, len(sizes)), parts - 1)]
        heaviest = {
            starts: max(sum(sizes[a:b]) for a, b in pairwise([*starts, len(sizes)]))
            for starts in splits
        }
        assert heaviest[split_evenly(sizes, parts)] == min(heaviest.values())


@pytest.mark.parametrize("starts", [(0, 31), (0, 14, 30, 46)])
def test_local_layers_still_free_their_pages_in_every_stage(configs, starts):
    model = config_of(configs / "gemma-3-27b").model
    groups = group_layers(model, 32768, starts)
    assert sorted(layer for group in groups for layer in group.layers) == list(range(62))
    assert all(model.layers[n].window == group.window for group in groups for n in group.layers)
    for stage in stage_layers(starts, 62):
        assert count_arrays(within(groups, stage)) * len(groups) <= 1.3 * len(stage)
