"""Lending the devices' memory to a trainer, and taking it back."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from jaxllm import LLM, GenerationError, LoRARequest, RequestError
from jaxllm.cluster.executor import ClusterExecutor
from jaxllm.cluster.host import Host
from jaxllm.runtime import device_memory, weights
from jaxllm.runtime.devices import allocator
from jaxllm.runtime.offload import host_memory
from jaxllm.runtime.start import create_executor
from pallas_kernels.target import Gpu
from tests.layouts import config_of, layout_of
from tests.llm.training import answer, cached_tokens, compiling_nothing, tensors_of, trained
from tests.tiny_adapters import write_adapter


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture(scope="module", params=[1, pytest.param(4, marks=pytest.mark.slow)])
def started(request, tiny, tmp_path_factory):
    """With an adapter that is on the devices and nowhere else."""
    others = device_bytes()
    folder = write_adapter(tmp_path_factory.mktemp("lora"), tiny())
    lora = LoRARequest("kept", 1, folder)
    options = {
        "enable_lora": True,
        "num_gpu_blocks_override": 512,
        "tensor_parallel_size": min(request.param, jax.device_count()),
    }
    with LLM(tiny(), max_model_len=64, enable_sleep_mode=True, **options) as llm:

        def answers():
            return answer(llm), answer(llm, lora_request=lora)

        expected = answers()
        assert expected[0] != expected[1]
        assert cached_tokens(llm) == 32
        shutil.rmtree(folder)
        yield llm, lambda: answers() == expected, lambda: device_bytes() - others


def test_level_1_is_refused_if_the_host_has_no_room(tiny, monkeypatch):
    """Though it has room for each stage's weights alone."""
    monkeypatch.setattr(device_memory.DeviceMemory, "bytes_to_offload", 600)
    with LLM(tiny(), pipeline_parallel_size=2, max_model_len=64) as llm:
        monkeypatch.setattr(allocator, "measure_host", lambda: allocator.Memory(2**30, 1000))
        with pytest.raises(RequestError, match=r"host memory.*level=2"):
            llm.sleep()
        llm.sleep(level=2)


def test_no_replica_sleeps_unless_their_host_has_room_for_all(tiny, monkeypatch):
    monkeypatch.setattr(device_memory.DeviceMemory, "bytes_to_offload", 600)
    with LLM(tiny(), data_parallel_size=2, max_model_len=64) as llm:
        monkeypatch.setattr(host_memory, "free_bytes", lambda: 1199)
        with pytest.raises(RequestError, match=r"^The weights need .* free for each replica"):
            llm.sleep()
        monkeypatch.setattr(host_memory, "free_bytes", lambda: 1200)
        llm.sleep()


def test_no_host_sleeps_if_another_has_no_room(tiny, monkeypatch):
    hosts = [Host(), Host()]
    workers = SimpleNamespace(
        on_failure=None, ask=lambda name, *given: [getattr(each, name)(*given) for each in hosts]
    )
    with ExitStack() as stack:
        for host in hosts:
            host._executor = create_executor(config_of(tiny(), max_model_len=64))
            stack.callback(host._executor.close)
        cluster = ClusterExecutor(workers, hosts[0]._executor.capacity, stack)
        full = hosts[1]._executor.stages[0].device_memory()
        needed = property(lambda memory: 2**60 * (memory is full))
        monkeypatch.setattr(device_memory.DeviceMemory, "bytes_to_offload", needed)
        with pytest.raises(RequestError, match="host memory"):
            cluster.sleep(keep_weights=True)
        assert cluster.why_not_ready() is None
        cluster.sleep(keep_weights=False)
        assert all("asleep" in host.relay("why_not_ready") for host in hosts)


@pytest.mark.parametrize(
    ("gpu", "is_offloaded"), [(Gpu(90, 132), False), (Gpu(90, 132), True), (None, False)]
)
def test_only_weights_on_a_gpu_need_more_host_memory(tiny, gpu, is_offloaded):
    layout, weights = replace(layout_of(tiny()), gpu=gpu), [np.zeros(10, np.float32)]
    programs = Mock(layout=layout, weights=weights)
    held = device_memory.DeviceMemory(programs, SimpleNamespace(is_offloaded=is_offloaded))
    assert held.bytes_to_offload == (40 if gpu and not is_offloaded else 0)


def test_level_1_frees_the_devices_and_wakes_as_it_was(started):
    llm, is_unchanged, held = started
    awake = held()
    with compiling_nothing():
        llm.sleep()
        llm.sleep()
        assert held() < 100
        with pytest.raises(GenerationError, match=r"asleep \(weights, kv_cache\). Call wake_up"):
            answer(llm)
        llm.wake_up(tags=["weights"])
        assert 100 < held() < awake / 2
        with pytest.raises(GenerationError, match=r"asleep \(kv_cache\)"):
            answer(llm)
        llm.wake_up()
        llm.wake_up()
        assert held() == awake
        assert cached_tokens(llm) == 0
        assert is_unchanged()


@pytest.mark.parametrize("awake", [[], ["weights"], ["kv_cache"], ["weights", "kv_cache"]])
def test_level_2_needs_every_weight_again(started, tiny, awake):
    llm, is_unchanged, held = started
    arrays = tensors_of(tiny())
    last = "model.layers.0.mlp.up_proj.weight"
    with compiling_nothing():
        llm.sleep(level=2)
        if awake:
            llm.wake_up(awake)
        llm.update_weights({name: array for name, array in arrays.items() if name != last})
        assert awake or held() < 100
        llm.wake_up()
        with pytest.raises(GenerationError, match=f"lacks '{last}', after sleep"):
            answer(llm)
        llm.update_weights({last: arrays[last]})
        assert is_unchanged()


def test_an_update_during_level_1_is_there_on_waking(started, tiny):
    llm, is_unchanged, _ = started
    llm.update_weights(tensors_of(tiny(edit=trained)))
    assert not is_unchanged()
    llm.sleep()
    llm.update_weights(tensors_of(tiny()))
    llm.wake_up()
    assert is_unchanged()


@pytest.mark.parametrize(
    ("module", "name"), [(weights, "placed"), (device_memory, "zeros_for_abstract")]
)
def test_waking_with_no_room_can_be_tried_again(started, monkeypatch, module, name):
    llm, is_unchanged, _ = started

    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    llm.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(module, name, exhausted)
        with pytest.raises(RequestError, match=r"out of memory.*wake_up\(\) again"):
            llm.wake_up()
    with pytest.raises(GenerationError, match="asleep"):
        answer(llm)
    llm.wake_up()
    assert is_unchanged()


def test_unknown_levels_and_tags_are_refused(started):
    llm, is_unchanged, _ = started
    with pytest.raises(RequestError, match="level must be 1"):
        llm.sleep(3)
    for tags in ("weights", ["cache"], []):
        with pytest.raises(RequestError, match="tags must be"):
            llm.wake_up(tags)
    assert is_unchanged()
