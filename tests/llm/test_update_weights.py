"""After `update_weights`, a model is the one that a fresh load of those weights gives."""

import gc
import shutil
import weakref

import jax
import numpy as np
import pytest
import torch

from jaxllm import LLM, GenerationError, RequestError
from jaxllm.checkpoints import load
from tests.llm.training import (
    PROMPT,
    answer,
    cached_tokens,
    compiling_nothing,
    scattered,
    tensors_of,
    trained,
)
from tests.matching import scored
from tests.tiny_fp8 import alter_tensors, write_fp8
from tests.tiny_groups import FORMATS, wide
from tests.tiny_models import reference_model

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

KEYS = "model.layers.1.self_attn.k_proj.weight"


def start(folder, **options):
    return LLM(folder, max_model_len=64, **options)


def fresh(folder, **options):
    with start(folder, **options) as llm:
        return answer(llm)


def assert_updates(old, new, arrays=None, **options):
    """In two calls, each with half of the tensors, so that every fused weight is cut in two."""
    pairs = sorted((arrays or scattered(tensors_of(new))).items())
    modules = sorted({name.rpartition(".")[0] for name, _ in pairs})
    with start(old, **options) as llm:
        before = answer(llm)
        with compiling_nothing():
            for half in (modules[::2], modules[1::2]):
                llm.update_weights(pair for pair in pairs if pair[0].rpartition(".")[0] in half)
            after = answer(llm)
    options.pop("load_format", None)
    assert before != after == fresh(new, **options)


@pytest.fixture
def original(llm, tiny):
    """The shared model's answer. It gets its weights back afterwards."""
    yield answer(llm)
    llm.update_weights(tensors_of(tiny()))


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"tensor_parallel_size": 4, "quantization": "fp8"}),
        ("llama", {"tensor_parallel_size": 4, "dtype": "bfloat16"}),
        ("qwen3_moe", {"tensor_parallel_size": 2}),
        ("granitemoe", {"quantization": "fp8"}),
        ("scout", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ("gemma3_text", {}),
        ("gpt_oss", {"tensor_parallel_size": 3, "quantization": "fp8"}),
        ("gpt_oss", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
    ],
)
def test_outputs_equal_a_fresh_loads(tiny, family, options):
    assert_updates(tiny(family), tiny(family, edit=trained), **options)


@slow
def test_one_experts_biases_are_updated_and_the_others_stay(tiny):
    def shifted(model):
        model.model.layers[1].mlp.experts.gate_up_proj_bias[2, 1::2] += 3
        model.model.layers[1].mlp.experts.down_proj_bias[2] += 1

    new, prefix = tiny("gpt_oss", edit=shifted), "model.layers.1.mlp.experts"
    tensors = tensors_of(new)
    arrays = {
        f"{prefix}.2.up_proj.bias": tensors[f"{prefix}.gate_up_proj_bias"][2, 1::2],
        f"{prefix}.2.down_proj.bias": tensors[f"{prefix}.down_proj_bias"][2],
    }
    assert_updates(tiny("gpt_oss"), new, arrays, tensor_parallel_size=2)


@slow
@pytest.mark.parametrize("family", ["mixtral", "gemma3"])
def test_the_names_and_layouts_of_transformers_memory(tiny, family):
    """Mixtral's experts are stacked and fused there, and Gemma's tied head is listed."""
    new = tiny(family, edit=trained)
    arrays = {name: one.numpy() for name, one in reference_model(new).state_dict().items()}
    assert arrays.keys() != tensors_of(new).keys()
    assert_updates(tiny(family), new, arrays)


@slow
@pytest.mark.parametrize("family", ["gemma3", "llama4_vision"])
def test_a_tower_is_updated_and_encoded_images_are_forgotten(tiny, family):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    placeholder = "<start_of_image>" if family == "gemma3" else "<|image|>"
    prompt = {"prompt": f"a{placeholder}b", "multi_modal_data": {"image": Image.fromarray(pixels)}}
    new = tiny(family, edit=trained)
    with start(tiny(family), tensor_parallel_size=2) as llm:
        answer(llm, prompt)
        with compiling_nothing():
            llm.update_weights(scattered(tensors_of(new)))
            updated = answer(llm, prompt)
            llm.sleep()
            llm.wake_up()
            assert answer(llm, prompt) == updated
    with start(new, tensor_parallel_size=2) as llm:
        assert answer(llm, prompt) == updated


@slow
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_start_with_dummy_weights_has_compiled_the_loader(tiny, monkeypatch, quantization):
    monkeypatch.setattr(load, "PIECE_BYTES", 1 << 16)  # so that experts are sent in pieces
    load._programs.cache_clear()
    options = {"load_format": "dummy", "quantization": quantization, "tensor_parallel_size": 2}
    assert_updates(tiny("mixtral"), tiny("mixtral", edit=trained), **options)


@slow
def test_a_start_that_quantized_in_pieces_has_compiled_the_loader(tiny, monkeypatch):
    monkeypatch.setattr(load, "PIECE_BYTES", 20_000)
    load._programs.cache_clear()
    assert_updates(tiny(), tiny(edit=trained), quantization="fp8")


@slow
@pytest.mark.parametrize("scheme", [("tensor", "static"), ((16, 16),)])
def test_an_fp8_checkpoint_takes_another(tiny, tmp_path, scheme):
    old = write_fp8(tiny("mixtral"), tmp_path / "old", *scheme).folder
    new = write_fp8(tiny("mixtral", edit=trained), tmp_path / "new", *scheme).folder
    scales = {"model.layers.1.self_attn.v_scale": torch.tensor(0.02)}
    alter_tensors(old, lambda _: {"model.layers.1.self_attn.k_scale": torch.tensor(0.01)})
    alter_tensors(new, lambda _: scales)
    options = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}
    arrays = scattered(tensors_of(new))
    alter_tensors(new, lambda _: {"model.layers.1.self_attn.k_scale": torch.tensor(0.01)})
    with start(old, **options) as llm:
        llm.update_weights(arrays)
        assert answer(llm) == fresh(new, **options)


@slow
@pytest.mark.parametrize("scheme", [("channel", "static"), ((16, 16),)])
def test_an_fp8_checkpoint_takes_floats_and_keeps_its_calibration(tiny, tmp_path, scheme):
    source = tiny(edit=trained)
    old = write_fp8(tiny(), tmp_path / "old", *scheme).folder
    new = write_fp8(source, tmp_path / "new", *scheme).folder
    kept = {name: one for name, one in tensors_of(old).items() if name.endswith("input_scale")}
    alter_tensors(new, lambda _: {name: torch.tensor(one) for name, one in kept.items()})
    assert_updates(old, new, tensors_of(source), tensor_parallel_size=2)


@slow
def test_the_head_of_a_tied_model_is_its_embedding(tiny):
    old, new = (tiny(edit=edit, tie_word_embeddings=True) for edit in (None, trained))
    arrays = tensors_of(new)
    arrays["lm_head.weight"] = table = arrays.pop("model.embed_tokens.weight")
    with start(old) as llm:
        with pytest.raises(RequestError, match="ties the output head"):
            llm.update_weights(arrays | {"model.embed_tokens.weight": table + 1})
        llm.update_weights(arrays)
        assert answer(llm) == fresh(new)


def test_one_tensor_changes_alone_and_the_prefix_cache_is_dropped(llm, original, tiny, tmp_path):
    keys = tensors_of(tiny(edit=trained))[KEYS]
    edited = alter_tensors(
        shutil.copytree(tiny(), tmp_path / "m"), lambda _: {KEYS: torch.tensor(keys)}
    )
    assert cached_tokens(llm) == 32
    llm.update_weights({KEYS: np.asfortranarray(keys)})
    assert cached_tokens(llm) == 0
    assert original != answer(llm) == fresh(edited)


def test_the_callers_arrays_are_not_shared_kept_or_deleted(llm, original, tiny):
    on_host = tensors_of(tiny(edit=trained))
    llm.update_weights(on_host)
    expected = answer(llm)
    on_devices = scattered({name: array.copy() for name, array in on_host.items()})
    for array in on_host.values():
        array[:] = 0
    assert answer(llm) == expected != original

    llm.update_weights(on_devices)
    assert all(each._npy_value is None for each in on_devices.values())  # no copy on the host
    references = list(map(weakref.ref, on_host.values()))
    del array, on_host
    assert not any(reference() is not None for reference in references)
    for each in on_devices.values():
        assert not each.is_deleted()
        each.delete()
    assert answer(llm) == expected


@pytest.mark.parametrize("place", [jax.device_put, scattered])
def test_arrays_on_devices_are_freed_without_the_garbage_collector(llm, tiny, place):
    gc.disable()
    try:
        before = len(jax.live_arrays())
        llm.update_weights(place(tensors_of(tiny())))
        assert len(jax.live_arrays()) <= before
    finally:
        gc.enable()


def deleted():
    array = jax.numpy.zeros((48, 72))
    array.delete()
    return array


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("model.layers.2.mlp.up_proj.weight", lambda: np.zeros((104, 72)), "layers.2.*not use"),
        ("embed_tokens.weight", lambda: np.zeros((259, 72)), "'embed_tokens.weight'.*not use"),
        (KEYS, lambda: np.zeros((72, 48)), r"k_proj.*\[72, 48\].*\[48, 72\]"),
        (KEYS, lambda: np.zeros((48, 72), np.int32), "k_proj.*int32"),
        (KEYS, lambda: [[0.0] * 72] * 48, "k_proj.*list. Pass a jax.Array"),
        (KEYS, lambda: torch.zeros(48, 72, device="meta"), "k_proj.*no values"),
        (KEYS, lambda: torch.zeros(48, 72).to_sparse(), "k_proj.*dense"),
        (KEYS, lambda: torch.zeros(48, 72, dtype=torch.int32), "k_proj.*int32"),
        (KEYS, deleted, "k_proj.*donated"),
        ("model", lambda: {"norm": np.zeros(72)}, "flat mapping"),
    ],
)
def test_a_bad_update_changes_nothing(llm, original, name, make, words):
    with pytest.raises(RequestError, match=words) as caught:
        llm.update_weights({"model.norm.weight": np.zeros(72), name: make()})
    assert "download" not in str(caught.value)
    assert cached_tokens(llm) == 32
    assert answer(llm) == original


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_models_parameters_give_what_their_values_give(llm, tiny, dtype):
    given = {
        name: torch.nn.Parameter(weight.to(dtype).t().contiguous().t())  # strided, with a gradient
        for name, weight in reference_model(tiny(edit=trained)).named_parameters()
    }
    try:
        before = answer(llm)
        llm.update_weights(given)
        from_torch = answer(llm)
        llm.update_weights({name: each.detach().float().numpy() for name, each in given.items()})
        assert before != from_torch == answer(llm)
    finally:
        llm.update_weights(tensors_of(tiny()))
        cached_tokens(llm)


@pytest.mark.parametrize("given", [{}, None, [np.zeros(2)], [(KEYS, np.zeros(1))] * 2])
def test_what_is_no_set_of_named_arrays_is_refused(llm, given):
    with pytest.raises(RequestError, match=r"flat mapping|twice"):
        llm.update_weights(given)


def test_an_update_that_stops_halfway_leaves_nothing_to_run(llm, original, tiny, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    arrays = {KEYS: tensors_of(tiny())[KEYS]}
    with monkeypatch.context() as patch:
        patch.setattr(load, "_assemble", exhausted)
        with pytest.raises(RequestError, match=r"out of memory.*update_weights\(\) again"):
            llm.update_weights(arrays)
    with pytest.raises(GenerationError, match=f"lacks '{KEYS}'"):
        answer(llm)
    llm.update_weights(arrays)
    assert answer(llm) == original


def test_an_open_stream_ends_on_the_old_weights(llm, original, tiny):
    expected = llm.generate(PROMPT, scored(24))[0].outputs[0].token_ids
    arrays = tensors_of(tiny(edit=trained))
    stream = llm.stream(PROMPT, scored(24))
    first = next(stream)
    llm.update_weights(arrays)
    assert [id_ for delta in (first, *stream) for id_ in delta.token_ids] == expected
    assert cached_tokens(llm) == 0


@slow
def test_a_4_bit_model_takes_quantized_tensors_and_refuses_floats(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "PIECE_BYTES", 20_000)
    sources = {"old": wide(tiny, "mixtral"), "new": wide(tiny, "mixtral", edit=trained)}
    old, new = (FORMATS["gptq-actorder"](sources[k], tmp_path / k).folder for k in ("old", "new"))
    arrays, keys = tensors_of(new), KEYS.removesuffix("weight")
    with start(old, tensor_parallel_size=2) as llm:
        before = answer(llm)
        with pytest.raises(RequestError, match=r"No weight .*does not quantize"):
            llm.update_weights(tensors_of(sources["new"]))
        with pytest.raises(RequestError, match=r"No weight .*q_proj.*fused with"):
            llm.update_weights({name: one for name, one in arrays.items() if keys in name})
        with pytest.raises(RequestError, match=r"No weight .*activation order"):
            llm.update_weights(arrays | {keys + "g_idx": arrays[keys + "g_idx"][::-1]})
        assert answer(llm) == before
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        with compiling_nothing():
            llm.update_weights(arrays)
        llm.wake_up()
        assert before != answer(llm) == fresh(new, tensor_parallel_size=2)
