"""LoRA adapters on a real `jaxllm serve`, against peft."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from jaxllm.v1 import inference_pb2 as pb
from tests.matching import random_prompt
from tests.server.harness import (
    PATIENCE,
    assert_matches,
    listed,
    load,
    refused,
    scored,
    serving,
    unload,
    wait_for,
)
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

WEIGHTS = "adapter_model.safetensors"
RANKS = {"a": 8, "org/b": 2, "c": 16, "d": 4, "e f": 1}
PROMPT = random_prompt(64)["prompt_token_ids"]


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(root / f"r={rank},run", model, seed=rank, r=rank)
        for name, rank in RANKS.items()
    }


@pytest.fixture(scope="module")
def reference(model, folders):
    return functools.cache(
        lambda name: (
            reference_with_adapter(model, folders[name]) if name else reference_model(model)
        )
    )


@pytest.fixture(scope="module")
def server(model, folders, tmp_path_factory):
    """A server with more adapters than slots, and than places in host memory."""
    modules = [f"{name}={folder}" for name, folder in folders.items()]
    modules[2] = json.dumps({"name": "c", "path": str(folders["c"]), "base_model_name": "other"})
    flags = ["--enable-lora", "--max-loras=2", "--max-cpu-loras=3", "--lora-modules", *modules]
    allow = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with serving(tmp_path_factory.mktemp("server"), model, *flags, env=allow) as server:
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture
def stub(server):
    yield server.stub
    for name in listed(server.stub).keys() - RANKS.keys():
        unload(server.stub, name)


def truncated(source, folder):
    shutil.copytree(source, folder)
    (folder / WEIGHTS).write_bytes((source / WEIGHTS).read_bytes()[:-100])
    return folder


def test_the_modules_of_the_command_line_are_listed(server, folders):
    assert listed(server.stub) == {name: str(folder) for name, folder in folders.items()}
    assert server.log.count("base_model_name") == 1


def test_more_adapters_than_slots_are_served_and_broken_ones_fail_alone(
    stub, folders, reference, tmp_path
):
    names = [*RANKS, ""]
    calls = [stub.Generate.future(scored(PROMPT, 12, adapter=name)) for name in names]
    broken = {"missing": tmp_path / "absent", "cut": truncated(folders["a"], tmp_path / "cut")}
    for name, folder in broken.items():
        assert folder.name in refused(StatusCode.INVALID_ARGUMENT, load, stub, name, folder)
        assert name in refused(StatusCode.NOT_FOUND, stub.Generate, scored(PROMPT, 1, adapter=name))
    for name, call in zip(names, calls, strict=True):
        assert_matches(PROMPT, call.result(), reference(name))


def test_an_adapter_that_breaks_on_disk_fails_alone(stub, folders, reference, tmp_path):
    load(stub, "x", shutil.copytree(folders["a"], tmp_path / "x"))
    for name in RANKS:  # these push it out of host memory
        stub.Generate(scored(PROMPT, 1, adapter=name))
    (tmp_path / "x" / WEIGHTS).write_bytes(b"")
    bad, good = (stub.Generate.future(scored(PROMPT, 8, adapter=name)) for name in ("x", "a"))
    assert bad.code() == StatusCode.INTERNAL and "'x'" in bad.details()
    assert_matches(PROMPT, good.result(), reference("a"))


@pytest.mark.parametrize("replace", [False, True])
def test_a_reloaded_name_serves_its_new_weights(stub, folders, reference, tmp_path, replace):
    asked = scored(PROMPT, 8, adapter="x")
    load(stub, "x", shutil.copytree(folders["a"], tmp_path / "x"))
    assert_matches(PROMPT, stub.Generate(asked), reference("a"))
    assert stub.Generate(asked).usage.cached_tokens > 0
    if not replace:
        unload(stub, "x")
        refused(StatusCode.NOT_FOUND, stub.Generate, asked)
        assert "x" not in listed(stub)
    shutil.copytree(folders["d"], tmp_path / "x", dirs_exist_ok=True)
    load(stub, "x", tmp_path / "x", replace=replace)
    answer = stub.Generate(asked)
    assert answer.usage.cached_tokens == 0
    assert_matches(PROMPT, answer, reference("d"))


def test_a_refused_replacement_keeps_the_old_adapter(stub, model, folders, reference, tmp_path):
    assert "'a'" in refused(StatusCode.ALREADY_EXISTS, load, stub, "a", folders["c"])
    large = write_adapter(tmp_path / "large", model, r=32)
    details = refused(StatusCode.INVALID_ARGUMENT, load, stub, "a", large, replace=True)
    assert "32" in details and "16" in details
    assert_matches(PROMPT, stub.Generate(scored(PROMPT, 4, adapter="a")), reference("a"))


def test_of_simultaneous_loads_of_a_name_one_wins(stub, folders):
    sources = [str(folder) for folder in folders.values()]
    calls = [stub.LoadAdapter.future(pb.LoadAdapterRequest(name="x", source=s)) for s in sources]
    codes = [call.code() for call in calls]
    assert codes.count(StatusCode.ALREADY_EXISTS) == len(calls) - 1
    assert listed(stub)["x"] == sources[codes.index(StatusCode.OK)]


def test_a_stream_is_unchanged_while_adapters_come_and_go(stub, folders, reference):
    load(stub, "x", folders["a"])
    stream = stub.GenerateStream(scored(PROMPT, None, adapter="x"))
    answer = pb.GenerateResponse(choices=[next(stream).delta])
    token_ids = answer.choices[0].token_ids

    def read():
        for chunk in stream:
            answer.choices[0].MergeFrom(chunk.delta)

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read)
        unload(stub, "x")  # even its own name goes to other weights
        others = {}
        for name in ("org/b", "c", "d"):
            load(stub, "x", folders[name])
            others[name] = stub.Generate(scored(PROMPT, 3, adapter="x"))
            unload(stub, "x")
        so_far = len(token_ids)
        wait_for(lambda: len(token_ids) > so_far + 16 or reading.done())
        assert stream.cancel(), "the stream ended before the adapters had changed"
    assert_matches(PROMPT, answer, reference("a"))
    for name, other in others.items():
        assert_matches(PROMPT, other, reference(name))


@pytest.mark.slow
def test_a_bad_module_stops_the_start(model, folders, tmp_path):
    modules = [f"a={folders['a']}", f"cut={truncated(folders['a'], tmp_path / 'cut')}"]
    flags = ["--enable-lora", "--enforce-eager", "--lora-modules", *modules]
    with serving(tmp_path, model, *flags) as server:
        assert server.process.wait(PATIENCE) == 1
    assert "'cut'" in server.log.splitlines()[-1]
    assert "Ready" not in server.log and "Traceback" not in server.log
