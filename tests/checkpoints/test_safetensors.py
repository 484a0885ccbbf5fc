import json
import mmap
import os
import random
import resource
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from jaxllm.checkpoints import safetensors
from jaxllm.checkpoints.safetensors import Checkpoint, read_into
from jaxllm.types.errors import ConfigError

ONES = np.ones((4, 6), np.float32)


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_by_hand(folder, header, data):
    file, text = folder / "model.safetensors", json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return file


def cannot_map(*arguments, **options):
    raise OSError("No such device")


@pytest.mark.parametrize("mapper", [mmap.mmap, cannot_map])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.int8])
def test_slices_from_many_threads_equal_numpy(tmp_path, monkeypatch, dtype, mapper):
    monkeypatch.setattr(mmap, "mmap", mapper)
    monkeypatch.setattr(safetensors, "CHUNK_BYTES", 100)
    shapes = [(), (0, 3), (11,), (13, 7), (5, 3, 40)]
    normal, choose = np.random.default_rng(0).normal, random.Random(0).choice
    arrays = {str(shape): np.array(normal(0, 30, shape)).astype(dtype) for shape in shapes}
    save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
    tensors = Checkpoint(tmp_path).tensors
    assert {name: (each.shape, each.dtype) for name, each in tensors.items()} == {
        name: (each.shape, each.dtype) for name, each in arrays.items()
    }
    bounds = [None, None, 0, 1, 3, 6, -2, 99]
    cases = [
        (name, tuple(slice(choose(bounds), choose(bounds)) for _ in range(axes)))
        for name, array in arrays.items()
        for axes in list(range(array.ndim + 1)) * 30
    ]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda case: tensors[case[0]].read(case[1]), cases)
    for (name, index), result in zip(cases, results, strict=True):
        np.testing.assert_array_equal(result, arrays[name][index], strict=True)


@pytest.mark.parametrize("index", [(slice(2, 5),), (slice(None), slice(1, 4))])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("margin", [0, 1])
def test_reading_into_a_part_of_an_array_leaves_the_rest(tmp_path, index, dtype, margin):
    array = np.arange(1, 43).reshape(7, 6).astype(ml_dtypes.bfloat16)
    save_file({"small": array}, tmp_path / "model.safetensors")
    expected = np.pad(array[index].astype(dtype), [(1, 1), (margin, 0)])
    out = np.zeros_like(expected)
    read_into(out[1:-1, margin:], Checkpoint(tmp_path).tensors["small"], index)
    np.testing.assert_array_equal(out, expected, strict=True)


def test_reading_into_an_array_makes_no_copy_on_the_way(tmp_path):
    array = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    save_file({"big": array}, tmp_path / "model.safetensors")
    tensor, out = Checkpoint(tmp_path).tensors["big"], np.zeros_like(array)
    tracemalloc.start()
    try:
        read_into(out, tensor, ())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes // 16
    np.testing.assert_array_equal(out, array)


def test_reading_a_few_columns_does_not_hold_the_tensor(tmp_path):
    save_file({"big": np.zeros((2048, 4096), np.float32)}, tmp_path / "model.safetensors")
    tracemalloc.start()
    try:
        Checkpoint(tmp_path).tensors["big"].read((slice(None), slice(0, 64)))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    assert kept < 1 << 18


@pytest.mark.skipif(not psutil.LINUX, reason="counts bytes through /proc")
def test_other_columns_are_not_copied_and_nothing_stays_mapped(tmp_path):
    array = np.arange(3000 * 1000, dtype=np.float32).reshape(3000, 1000)
    save_file({"big": array}, tmp_path / "model.safetensors")
    tensor, process = Checkpoint(tmp_path).tensors["big"], psutil.Process()
    before = process.io_counters().read_chars
    shard = tensor.read((slice(None), slice(125, 250)))
    assert process.io_counters().read_chars - before < shard.nbytes
    np.testing.assert_array_equal(shard, array[:, 125:250])
    assert str(tensor.file) not in {each.path for each in process.memory_maps()}


@pytest.mark.skipif(not psutil.LINUX, reason="limits the address space")
def test_a_file_too_large_to_map_opens(tmp_path):
    size = 1 << 36
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    file = write_by_hand(tmp_path, {"big": entry}, b"\x07")
    os.truncate(file, file.stat().st_size - 1 + size)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size // 2, before[1])
    )
    try:
        first = Checkpoint(tmp_path).tensors["big"].read((slice(2),))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        file.unlink()
    assert first.tolist() == [7, 0]


def test_metadata_may_hold_more_than_strings(tmp_path):
    entry = {"dtype": "F32", "shape": [4, 6], "data_offsets": [0, 96]}
    write_by_hand(tmp_path, {"__metadata__": {"step": 7}, "weight": entry}, ONES.tobytes())
    np.testing.assert_array_equal(Checkpoint(tmp_path).tensors["weight"].read(), ONES)


def test_shards_written_by_transformers_are_read(tiny, tmp_path):
    from tests.tiny_models import reference_model

    model = reference_model(tiny("qwen2"), "bfloat16")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    save_file({"stray": ONES}, tmp_path / "stray.safetensors")
    tensors = Checkpoint(tmp_path).tensors
    assert len({tensor.file for tensor in tensors.values()}) > 2
    assert tensors.keys() == model.state_dict().keys()
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(tensors[name].read().astype(np.float32), weight.float())


def test_without_an_index_other_copies_are_passed_over(tmp_path):
    for name in ("model-1", "model-2", "consolidated", "adapter_model", "._model-1"):
        save_file({name: ONES}, tmp_path / f"{name}.safetensors")
    assert list(Checkpoint(tmp_path).tensors) == ["model-1", "model-2"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"truncated: it has 167 bytes instead of 168.*download"),
        (lambda data: data[:20], "truncated.*header"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"more", "too long"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "damaged header"),
        (lambda data: data.replace(b"[4,6]", b"[4,5]"), "damaged header.*shape"),
        (lambda data: data.replace(b"[0,96]", b"[9,96]"), "damaged header.*`weight`"),
        (
            lambda data: data.replace(b"F32", b"C64").replace(b"[4,6]", b"[4,3]"),
            "'weight' as 'C64'",
        ),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_file_is_named(tmp_path, damage, message):
    file = tmp_path / "model.safetensors"
    save_file({"weight": ONES}, file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ConfigError, match=f"{file}.*{message}"):
        Checkpoint(tmp_path)


def test_any_damaged_header_byte_is_refused_or_harmless(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"weight": ONES}, file)
    data = file.read_bytes()
    for position in range(len(data) - ONES.nbytes):
        for byte in (b"\x00", b"9", b"-", b"\xff"):
            file.write_bytes(data[:position] + byte + data[position + 1 :])
            try:
                (tensor,) = Checkpoint(tmp_path).tensors.values()
            except ConfigError:
                continue
            np.testing.assert_array_equal(tensor.read(), ONES)


@pytest.mark.parametrize("lost", [4, 200_000])
@pytest.mark.parametrize("index", [(), (slice(None), slice(0, 2))])
def test_file_cut_after_its_header_was_read_is_refused(tmp_path, index, lost):
    file = tmp_path / "model.safetensors"
    save_file({"weight": np.ones((300, 300), np.float32)}, file)
    tensor = Checkpoint(tmp_path).tensors["weight"]
    file.write_bytes(file.read_bytes()[:-lost])
    with pytest.raises(ConfigError, match="cut short"):
        tensor.read(index)


def test_damage_behind_a_link_names_the_file_to_delete(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "model.safetensors").symlink_to("blob")
    with pytest.raises(ConfigError, match=r"Delete \S*/blob"):
        Checkpoint(tmp_path)


def test_a_missing_shard_and_a_duplicate_tensor_are_refused(tmp_path):
    write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    save_file({"a": ONES}, tmp_path / "1.safetensors")
    with pytest.raises(ConfigError, match=r"2\.safetensors is missing"):
        Checkpoint(tmp_path)
    save_file({"a": ONES, "b": ONES}, tmp_path / "2.safetensors")
    with pytest.raises(ConfigError, match=r"'a' is in both.*1\.safetensors.*2\.safetensors"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    "weight_map", [{}, [], {"a": 1}, {"a": "../other.safetensors"}, {"a": "pytorch_model.bin"}]
)
def test_a_damaged_index_is_refused(tmp_path, weight_map):
    write_index(tmp_path, weight_map)
    with pytest.raises(ConfigError, match=r"index\.json"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_pickles_are_refused_under_any_name(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    with pytest.raises(ConfigError, match="pickle can run code"):
        Checkpoint(tmp_path)
