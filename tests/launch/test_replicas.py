"""Several engines behind one client behave as one."""

import ctypes
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from jaxllm.frontend import Prompt
from jaxllm.launch.devices import assign_devices
from jaxllm.models.resolve import resolve
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError, EngineError, RequestError
from jaxllm.types.requests import Tile
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.step import TileCapacity
from tests.engine.simulator import SimulatedExecutor
from tests.launch import fakes
from tests.launch.helpers import ENDLESS, PATIENCE_SECONDS, assert_right, open_stream, run, start
from tests.launch.parrot import Parrot, write_adapter

ON_RAY = {"distributed_executor_backend": "ray"}  # only an option: the fakes start no cluster


def launch(folder, factory=fakes.working, where="in_thread", **options):
    options = {"data_parallel_size": 2, "skip_tokenizer_init": True} | options
    return fakes.start(where, folder, options, create_executor=factory)


def launch_with(folder, executors, **options):
    def factory(config, *, warm_up):
        return executors[config.replica]

    return launch(folder, factory, data_parallel_size=len(executors), **options)


def each(client, field):
    return [getattr(client.stats(replica), field) for replica in client.replicas]


def cached_tokens(client, prompt):
    run(client, generation := start(client, prompt, max_tokens=1))
    return generation.result().num_cached_tokens


@pytest.fixture
def logged(caplog):
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield caplog
    log.removeHandler(caplog.handler)


@pytest.fixture
def gpus(monkeypatch):
    """A driver that counts `gpus.count` GPUs."""
    driver, load = SimpleNamespace(count=4, cuInit=lambda flags: 0), ctypes.CDLL
    driver.cuDeviceGetCount = lambda into: setattr(into.contents, "value", driver.count)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **how: driver if "cuda" in str(name) else load(name, **how)
    )
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return driver


@pytest.fixture
def no_child_left():
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


def test_answers_are_right_and_aborts_reach_their_replica(folder):
    with launch(folder, data_parallel_size=3) as client:
        streams = [open_stream(client) for _ in range(3)]
        assert each(client, "num_running") == [1, 1, 1]
        streams[1].close()
        assert each(client, "num_running") == [1, 0, 1]
        batches = [[start(client, [n, 1], n=3, temperature=1) for n in range(9)] for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda batch: run(client, *batch), batches))
        for batch in batches:
            for generation in batch:
                assert_right(generation)
        for stream in streams:
            stream.close()
        assert each(client, "num_free_pages") == each(client, "num_pages")
        assert not any(load.open or load.prefills for load in client._replicas._balancer.loads)


def test_every_replica_gets_the_pixels_that_samples_share(folder):
    tiles = TileCapacity(slots=2, tokens=2, per_step=1)
    executors = [SimulatedExecutor(tiles=tiles) for _ in range(2)]
    with launch_with(folder, executors) as client:
        generation = start(client, n=2)
        tile = Tile(start=0, key=b"cat", pixels=b"fur")
        generation.requests[:] = [replace(one, tiles=[tile]) for one in generation.requests]
        run(client, generation)
    assert [executor.plans[0].tiles for executor in executors] == [[(tile, [0])]] * 2


def test_a_prompt_finds_its_cache_until_that_is_reset(folder):
    prompts = [[first] * 33 for first in range(3)]
    with launch(folder) as client:
        assert [cached_tokens(client, prompt) for prompt in prompts * 2] == [0] * 3 + [32] * 3
        assert client.reset_prefix_cache() is True
        assert each(client, "num_computed_tokens") == [2 * 34, 34]
        assert cached_tokens(client, prompts[0]) == 0  # nothing draws it back to the first
        assert each(client, "num_computed_tokens") == [2 * 34, 34 + 33]
        assert cached_tokens(client, prompts[1]) == cached_tokens(client, prompts[2]) == 0
        stream = open_stream(client)
        assert client.reset_prefix_cache() is False
        stream.close()


def test_the_context_is_the_shortest_that_any_has_room_for(folder):
    executors = [SimulatedExecutor() for _ in range(3)]
    for executor, length in zip(executors, (90, 70, 80), strict=True):
        executor.capacity = replace(executor.capacity, max_model_len=length)
    with launch_with(folder, executors, max_model_len=-1) as client:
        assert client.config.max_model_len == 70


def test_an_adapter_is_on_all_replicas_or_on_none(folder, tmp_path):
    config = resolve(fakes.options(folder, enable_lora=True))
    parrots = [Parrot(config, warm_up=None) for _ in range(2)]

    def held():
        return [parrot.settled(client, replica) for replica, parrot in enumerate(parrots)]

    with launch_with(folder, parrots, enable_lora=True) as client:
        adapter = client.adapters.load("x", write_adapter(tmp_path / "x", 7))
        generation = client.frontend.start(Prompt([1]), SamplingParams(n=2, max_tokens=1), adapter)
        assert [delta.token_ids for _, delta in run(client, generation)] == [[7], [7]]
        assert each(client, "adapters_in_slots") == [("x",)] * 2
        client.adapters.unload("x")
        assert held() == [[], []]
        with pytest.raises(RequestError, match=r"^The adapter 'y' is broken"):
            client.adapters.load("y", write_adapter(tmp_path / "y", "bad"))
        parrots[1]._load = lambda adapter, slot: 1 / 0
        with pytest.raises(RequestError, match=r"^Replica 1: The adapter 'z' could not be loaded"):
            client.adapters.load("z", write_adapter(tmp_path / "z", 8))
        assert held() == [[], []] and client.adapters.list() == []


class Changing(SimulatedExecutor):
    def __init__(self):
        super().__init__()
        self.changes = []

    def prepare_update(self, arrays):
        return lambda: self.changes.append([*arrays])

    def sleep(self, *, keep_weights, host_bytes):
        self.changes.append("sleep")

    def wake_up(self, tags):
        self.changes.append("wake")

    def why_not_ready(self):
        return None


def test_all_replicas_make_all_changes_in_one_order_and_keep_no_array(folder):
    executors, array = [Changing() for _ in range(3)], Changing()
    arrays, kept = {"w": array}, weakref.ref(array)
    del array
    with launch_with(folder, executors) as client:
        client.sleep(keep_weights=False)
        client.wake_up(["weights"])
        client.update_weights(arrays)
        assert not arrays and kept() is None
        assert [executor.changes for executor in executors] == [["sleep", "wake", ["w"]]] * 3
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(client.update_weights, [{str(n): 0} for n in range(20)]))
    assert executors[0].changes == executors[1].changes == executors[2].changes


def test_a_change_that_fails_on_one_replica_says_so(folder):
    def refuse(tags):
        raise RequestError("No room.")

    executors = [Changing(), Changing()]
    executors[1].wake_up = refuse
    with (
        launch_with(folder, executors) as client,
        pytest.raises(RequestError, match=r"^Replica 1: No room. It worked on another"),
    ):
        client.wake_up(["weights"])


def test_a_replica_that_dies_is_named_and_ends_the_others(folder, logged):
    executors, closed = [fakes.working(None, warm_up=None) for _ in range(2)], threading.Event()
    executors[0].close, executors[1].dispatch = closed.set, None
    with launch_with(folder, executors) as client:
        with pytest.raises(EngineError, match=r"^Replica 1: The engine has died: TypeError"):
            run(client, start(client, n=2, max_tokens=ENDLESS))
        assert closed.wait(PATIENCE_SECONDS)
    assert "Replica 1: Unexpected error in the engine" in logged.messages


def test_a_thread_that_cannot_start_is_named_and_frees_the_others(folder, logged):
    first = SimulatedExecutor()

    def factory(config, *, warm_up):
        log.info("%d%%", config.replica)
        return fakes.refusing(config, warm_up=warm_up) if config.replica else first

    with pytest.raises(ConfigError, match=r"^Replica 1: No room"):
        launch(folder, factory)
    log.info("Nobody's")
    assert first.closed
    assert list(dict.fromkeys(logged.messages)) == ["Replica 0: 0%", "Replica 1: 1%", "Nobody's"]


def test_dropping_the_client_ends_all_replicas(folder):
    executors = [SimulatedExecutor(), SimulatedExecutor()]
    launch_with(folder, executors)
    assert [executor.closed for executor in executors] == [True, True]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0,1", "2,3"]), ("7, 5,GPU-ab,2,-1,0", ["7,5", "GPU-ab,2"])],
)
def test_each_child_sees_only_its_own_gpus(folder, gpus, monkeypatch, visible, expected):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    config = resolve(fakes.options(folder, data_parallel_size=2, tensor_parallel_size=2))
    assignments = assign_devices(config)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in assignments] == expected
    assert [each.config.replica for each in assignments] == [0, 1]
    gpus.count = 3
    with pytest.raises(ConfigError, match=r"needs 4 GPUs, 2 for each replica, but .* 3\. Lower"):
        assign_devices(config)


def test_the_cpu_and_ray_need_no_gpus_here(folder, gpus, monkeypatch):
    def assignments(**options):
        config = resolve(fakes.options(folder, data_parallel_size=2, **options))
        return [
            (config.replica, config.options.data_parallel_size, environment)
            for config, environment in assign_devices(config)
        ]

    gpus.count = 1
    assert assignments(**ON_RAY) == [(0, 2, {}), (1, 2, {})]
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert assignments() == [(0, 1, {}), (1, 1, {})]
    monkeypatch.delenv("JAX_PLATFORMS")
    gpus.cuInit = lambda flags: 100  # CUDA_ERROR_NO_DEVICE
    assert assignments() == [(0, 1, {}), (1, 1, {})]


def test_children_serve_until_one_crashes(folder, gpus, capfd, no_child_left):
    with launch(folder, fakes.introducing, "in_child_process") as client:
        run(client, generation := start(client, n=2, temperature=1))
        assert_right(generation)
        stream = open_stream(client)
        with pytest.raises(EngineError, match=r"^Replica 1: The engine has died: .*SIGSEGV"):
            run(client, start(client, [fakes.CRASH]))
        with pytest.raises(EngineError, match="Replica 1"):
            list(stream)
    err = capfd.readouterr().err
    assert "Replica 0: I am 0 of 1 on 0\n" in err and "Replica 1: I am 1 of 1 on 1\n" in err


@pytest.mark.parametrize(
    ("factory", "kind", "message"),
    [
        (fakes.second_refusing, ConfigError, "^Replica 1: No room"),
        pytest.param(
            fakes.first_dying_once_ready,
            EngineError,
            "^Replica 0: .*code 3",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_child_that_fails_does_not_wait_for_another_to_load(
    folder, no_child_left, factory, kind, message
):
    with pytest.raises(kind, match=message):
        launch(folder, factory, "in_child_process", **ON_RAY)
