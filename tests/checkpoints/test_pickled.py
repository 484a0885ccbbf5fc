"""The restricted reader of torch.save's files, against torch."""

import os
import zipfile

import numpy as np
import pytest
import torch

from jaxllm.checkpoints.lora import pickled
from jaxllm.checkpoints.lora.pickled import read_pickled
from jaxllm.types.errors import ConfigError

MATRIX = torch.arange(35.0).reshape(5, 7)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "adapter_model.bin"


def rewrite(file, entry, edit, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, edit(data) if name.endswith(entry) else data)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_tensors_and_views_read_as_in_torch(file, dtype, protocol):
    matrix = MATRIX.to(dtype)
    tensors = torch.nn.Linear(3, 2).to(dtype).state_dict()  # ordered, and with metadata
    tensors.update(
        whole=matrix,
        rows=matrix[2:4],
        transposed=matrix.T,
        window=matrix[1::2, 2:5],
        repeated=matrix[1].expand(3, 7),
        empty=matrix[:0],
        parameter=torch.nn.Parameter(matrix),
    )
    torch.save(tensors, file, pickle_protocol=protocol)
    found = read_pickled(file)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (found[name].shape, f"torch.{found[name].dtype}") == (tensor.shape, str(dtype))
        for index in ((), (slice(1, 3),)):
            expected = tensor.detach().double()[index]
            np.testing.assert_array_equal(found[name].read(index).astype(float), expected)


def test_no_code_runs(file, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MATRIX, "other": MakesFolder()}, file)
    with pytest.raises(ConfigError, match=r"mkdir.*save_pretrained"):
        read_pickled(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ({"a": MATRIX}, {"_use_new_zipfile_serialization": False}, "before version 1.6"),
        (MATRIX, {}, "not a dictionary"),
        ({"state": {"a": MATRIX}}, {}, "not a dictionary"),
        ({(1, 2): MATRIX}, {}, "not a dictionary"),
        ({"a": [MATRIX]}, {}, "more than tensors"),
        ({"a": MATRIX.long()}, {}, "LongStorage"),
        ({"a": MATRIX._neg_view()}, {}, "negated"),
    ],
)
def test_anything_else_is_refused_with_the_way_to_convert_it(file, value, options, message):
    torch.save(value, file, **options)
    with pytest.raises(ConfigError, match=f"{message}.*save_pretrained"):
        read_pickled(file)


@pytest.mark.parametrize(
    ("entry", "edit", "message"),
    [
        ("data.pkl", lambda data: data.replace(b"K\x05K\x07", b"K\x06K\x07"), "damaged"),  # shape
        ("data.pkl", lambda data: data.replace(b"K\x07K\x01", b"K\x08K\x01"), "damaged"),  # stride
        (
            "data.pkl",
            lambda data: data.replace(b"K\x07K\x01", b"K\x07J\xff\xff\xff\xff"),
            "damaged",
        ),
        ("data.pkl", lambda data: data.replace(b"QK\x00", b"QK\x01"), "damaged"),  # offset
        ("data.pkl", lambda data: data + bytes(pickled.MAX_PICKLE_BYTES), "4 MiB"),
        ("data/0", lambda data: data[:-4], "damaged"),
        ("byteorder", lambda data: b"big", "big-endian"),
    ],
)
def test_a_tensor_cannot_reach_outside_its_storage(file, entry, edit, message):
    torch.save({"a": MATRIX}, file)
    rewrite(file, entry, edit)
    with pytest.raises(ConfigError, match=message):
        read_pickled(file)


def test_a_compressed_archive_and_an_lfs_pointer_are_named(file):
    torch.save({"a": MATRIX}, file)
    rewrite(file, "", bytes, zipfile.ZIP_DEFLATED)
    with pytest.raises(ConfigError, match="compressed"):
        read_pickled(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match="git lfs pull"):
        read_pickled(file)


@pytest.mark.slow
def test_any_damage_is_refused_or_stays_inside_the_file(file):
    def attempt():
        try:
            for tensor in read_pickled(file).values():
                assert tensor.read().shape == tensor.shape
        except ConfigError:
            return "refused"
        return "read"

    torch.save({"a": MATRIX, "b": MATRIX.T}, file)
    data, outcomes = file.read_bytes(), set()
    for at in range(len(data)):
        file.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        outcomes.add(attempt())
        file.write_bytes(data[:at])
        assert attempt() == "refused"
    for at in range(250):  # and with a checksum that fits the damage
        for byte in (b"\0", b"R", b"t", b"b"):
            file.write_bytes(data)
            rewrite(file, "data.pkl", lambda old, at=at, byte=byte: old[:at] + byte + old[at + 1 :])
            outcomes.add(attempt())
    assert outcomes == {"refused", "read"}
