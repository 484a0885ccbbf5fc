"""KV events reach a ZeroMQ subscriber in vLLM's frames."""

import pytest
import zmq
from msgspec import msgpack

from jaxllm.config.kv_events import endpoint_of_rank
from jaxllm.config.options import EngineOptions
from jaxllm.types.errors import ConfigError
from tests.launch import fakes
from tests.launch.helpers import PATIENCE_SECONDS, run, start

ON = {"enable_kv_cache_events": True}


def launch(folder, settings, where="in_thread", **options):
    options |= {"skip_tokenizer_init": True, "kv_events_config": ON | settings}
    return fakes.start(where, folder, options, create_executor=fakes.working)


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = int(PATIENCE_SECONDS * 1000)
    yield context
    context.destroy(linger=0)


@pytest.fixture
def ipc(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('kv')}/"


def replayed(context, address, first):
    with context.socket(zmq.DEALER) as socket:
        socket.connect(address)
        socket.send_multipart([b"not a request"])
        socket.send_multipart([b"", first.to_bytes(8)])
        end = [b"", b"", (-1).to_bytes(8, signed=True), b""]
        return [frames[1:] for frames in iter(socket.recv_multipart, end)]


@pytest.mark.parametrize(
    "where", ["in_thread", pytest.param("in_child_process", marks=pytest.mark.slow)]
)
def test_a_listening_router_gets_batches_and_can_have_them_again(folder, context, ipc, where):
    router = context.socket(zmq.SUB)
    router.subscribe(b"kv@")
    endpoint = f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"
    settings = {"endpoint": endpoint, "replay_endpoint": ipc + "replay", "topic": "kv@pod"}
    with launch(folder, settings, where) as client:
        while not router.poll(100):  # until the subscription has arrived
            client.reset_prefix_cache()
        run(client, start(client, range(33), max_tokens=1))
        while b"BlockStored" not in (frames := router.recv_multipart())[2]:
            pass
        topic, number, payload = frames
        _, [event], rank = msgpack.decode(payload)
        assert (topic, event["token_ids"], rank) == (b"kv@pod", list(range(32)), 0)
        last = int.from_bytes(number)
        assert replayed(context, ipc + "replay", last) == [frames]
        numbers = [int.from_bytes(each[1]) for each in replayed(context, ipc + "replay", 0)]
        assert numbers == list(range(last + 1))


def test_each_replica_has_its_own_address_and_keeps_its_last_batches(folder, context, ipc):
    settings = {"endpoint": ipc + "live", "replay_endpoint": ipc + "replay", "buffer_steps": 2}
    with launch(folder, settings, data_parallel_size=2) as client:
        for _ in range(3):
            client.reset_prefix_cache()
            for replica in 2 * [*client.replicas]:  # so that each loop has gone round
                client.stats(replica)
        for rank, name in enumerate(["replay", "replay_dp1"]):
            kept = replayed(context, ipc + name, 0)
            found = [(int.from_bytes(n), msgpack.decode(payload)[2]) for _, n, payload in kept]
            assert found == [(1, rank), (2, rank)]
    assert endpoint_of_rank("tcp://[::1]:5557", 3) == "tcp://[::1]:5560"


def test_a_port_in_use_stops_the_start(folder, context, ipc):
    holder = context.socket(zmq.ROUTER)
    taken = f"tcp://127.0.0.1:{holder.bind_to_random_port('tcp://127.0.0.1')}"
    with pytest.raises(ConfigError, match="already in use"):
        launch(folder, {"endpoint": ipc + "live", "replay_endpoint": taken})


@pytest.mark.parametrize(
    "settings", [None, {"enable_kv_cache_events": False}, ON | {"publisher": "null"}]
)
def test_events_are_off_unless_asked_for(settings):
    assert EngineOptions(kv_events_config=settings).kv_events is None


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"topic": "kv"}, {}, "enable_kv_cache_events"),
        (ON | {"port": 1}, {}, "unknown field `port`"),
        (ON | {"publisher": "kafka"}, {}, "kafka"),
        (ON | {"hwm": -1}, {}, "hwm"),
        (ON | {"endpoint": "inproc://kv"}, {}, "must be ipc://PATH"),
        (ON | {"endpoint": "tcp://*:65535"}, {"data_parallel_size": 2}, "1 to 65534"),
        (ON, {"enable_prefix_caching": False}, "prefix cache, which is off"),
    ],
)
def test_bad_settings_are_refused(settings, options, message):
    with pytest.raises(ConfigError, match=message):
        EngineOptions(kv_events_config=settings, **options)
