"""Faults are planted in the deployment alone, and must be both caught and placed."""

import jax
import numpy as np
import pytest
from msgspec.structs import replace

from jaxllm.checkpoints import load
from jaxllm.checkpoints.lora.rows import AdapterReader
from jaxllm.cli.check import DEPARTS
from jaxllm.runtime.executor import DeviceExecutor
from jaxllm.types.step import LAST_SAMPLED
from tests.tiny_adapters import write_adapter

slow = pytest.mark.slow
# One deployment for all quick tests, which is compiled once.
SPLIT = ["-tp=2", "--dtype=bfloat16", "--max-num-seqs=1", "--no-enable-prefix-caching"]
FP8 = ["--quantization=fp8", "--kv-cache-dtype=fp8"]


@pytest.fixture
def plant(monkeypatch):
    """`plant(name, change, leaf)` alters a weight's array as it lies on the devices."""

    def planted(name, change, leaf=0):
        load_weight = load.load_weight

        def faulty(checkpoint, layout, weight, names):
            leaves = load_weight(checkpoint, layout, weight, names)
            if f"{name}.weight" in names:
                sound = leaves[leaf]
                changed = change(np.array(sound)).astype(sound.dtype)
                leaves[leaf] = jax.device_put(changed, sound.sharding)
            return leaves

        monkeypatch.setattr(load, "load_weight", faulty)

    return planted


def swap_halves(axis):
    return lambda array: np.roll(array, array.shape[axis] // 2, axis)


def shift_second_share(table):
    half = len(table) // 2
    return np.concatenate([table[:half], np.roll(table[half:], 1, axis=0)])


def place(result):
    assert (result.status, result.report["agrees"]) == (DEPARTS, False)
    assert result.report["replicas"][0]["parts"][-1] == result.departure
    return result.departure["part"], result.departure["layer"]


def test_with_no_fault_it_agrees(check, tiny):
    result = check(tiny(), *SPLIT, "--port=1", text=True)
    assert result.status == 0
    assert result.out.endswith(f"Not checked: --port.\n\n{tiny()} agrees with the reference.\n")


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("model.layers.1.mlp.down_proj", swap_halves(1), ("layer", 1)),
        ("model.layers.0.self_attn.o_proj", lambda weight: 1.1 * weight, ("layer", 0)),
        ("model.embed_tokens", shift_second_share, ("embedding", None)),
        ("lm_head", shift_second_share, ("head", None)),
    ],
    ids=["swapped-shard", "wrong-scale", "shifted-embedding", "shifted-head"],
)
def test_a_faulty_weight_is_placed(check, tiny, plant, name, change, expected):
    plant(name, change)
    assert place(check(tiny(), *SPLIT)) == expected


def test_a_nan_is_placed_and_said_in_words(check, tiny, plant):
    plant("model.layers.1.mlp.down_proj", lambda weight: weight * np.nan)
    result = check(tiny(), *SPLIT, text=True)
    assert result.status == DEPARTS
    assert "at layer 1, with values that are NaN" in " ".join(result.out.split())
    assert check(tiny(), *SPLIT).departure["worst_token"] is None  # JSON has no infinity


def altering_chunks(monkeypatch, method, change):
    sound = getattr(DeviceExecutor, method)

    def faulty(executor, plan):
        return sound(executor, replace(plan, chunks=[*map(change, plan.chunks)]))

    monkeypatch.setattr(DeviceExecutor, method, faulty)


def test_a_fault_in_only_the_programs_that_serve(check, tiny, monkeypatch):
    def feeding_back_another(chunk):
        return replace(chunk, token_ids=[7]) if chunk.token_ids == [LAST_SAMPLED] else chunk

    altering_chunks(monkeypatch, "dispatch", feeding_back_another)
    assert place(check(tiny(), *SPLIT)) == ("serving", None)


@slow
def test_a_fault_in_only_the_sampler_without_logprobs(check, tiny, monkeypatch):
    dispatch = DeviceExecutor.dispatch

    def off_by_one(executor, plan):
        result = dispatch(executor, plan)()
        wrong = {slot: abs(token - 1) for slot, token in result.token_ids.items()}
        return lambda: result if result.logprobs else replace(result, token_ids=wrong)

    monkeypatch.setattr(DeviceExecutor, "dispatch", off_by_one)
    result = check(tiny(), *SPLIT)
    assert (*place(result), result.departure["where"]) == ("serving", None, "plain sampling")


def test_a_cache_that_is_overwritten_at_a_chunk_boundary(check, tiny, monkeypatch):
    first_pages = []

    def onto_the_first_pages(chunk):
        if chunk.start == 0:
            first_pages[:] = chunk.pages
        return replace(chunk, pages=first_pages[:2]) if chunk.start == 64 else chunk

    altering_chunks(monkeypatch, "observe", onto_the_first_pages)
    result = check(tiny(), *SPLIT)
    assert place(result) == ("layer", 0)
    assert "first chunk" not in result.departure["where"]


@slow
def test_a_wrong_fp8_scale_is_placed_in_its_stage(check, tiny, plant):
    plant("model.layers.1.mlp.down_proj", lambda scales: 2 * scales, leaf=1)
    result = check(tiny(), "-pp=2", "-tp=2", *FP8)
    assert (*place(result), result.departure["stage"]) == ("layer", 1, 1)


@slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("experts.down_proj", lambda experts: experts[[0, 1, 2, 3, 4, 5, 7, 6]]),
        ("router", lambda rows: rows[[0, 1, 2, 3, 4, 5, 7, 6]]),
    ],
    ids=["experts", "router"],
)
def test_two_swapped_experts_are_not_taken_for_a_tie(check, tiny, plant, name, change):
    plant(f"model.layers.1.mlp.{name}", change)
    flags = ["-tp=2", "--enable-expert-parallel", "--dtype=bfloat16"]
    assert place(check(tiny("mixtral"), *flags)) == ("layer", 1)


@slow
def test_a_wrong_adapter_is_named(check, tiny, tmp_path, monkeypatch):
    folders = [write_adapter(tmp_path / str(seed), tiny(), seed=seed) for seed in range(2)]
    flags = ["--enable-lora", "--lora-modules", f"sql={folders[0]}", f"law={folders[1]}"]
    assert check(tiny(), *flags).status == 0
    read, first = AdapterReader.read, []

    def always_the_first(reader, adapter):
        first.append(adapter)
        return read(reader, first[0])

    monkeypatch.setattr(AdapterReader, "read", always_the_first)
    result = check(tiny(), *flags)
    assert place(result) == ("layer", 0)
    assert "the adapter 'law'" in result.departure["where"]


@slow
def test_a_fault_in_the_tower(check, tiny, plant):
    plant("vision.layers.1.mlp.fc2", swap_halves(1))
    assert place(check(tiny("gemma3"), "-tp=2", "--dtype=bfloat16")) == ("tower", None)


@slow
def test_only_the_faulty_replica_departs(check, tiny, plant):
    scales = iter([1, 2])
    plant("model.norm", lambda weight: next(scales) * weight)
    result = check(tiny(), "--data-parallel-size=2")
    sound, faulty = (replica["departure"] for replica in result.report["replicas"])
    assert (result.status, sound, faulty["part"]) == (DEPARTS, None, "head")


@slow
@pytest.mark.parametrize(("flags", "scale"), [([], 1.1), (FP8, 2)], ids=["bfloat16", "fp8"])
def test_a_real_models_huge_activations_hide_nothing(check, smol, plant, flags, scale):
    plant("model.layers.15.mlp.down_proj", lambda array: scale * array, leaf=len(flags) // 2)
    assert place(check(smol, "--dtype=bfloat16", *flags)) == ("layer", 15)
