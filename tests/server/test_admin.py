"""Only the admin key pauses, sleeps, wakes and updates a server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from jaxllm.checkpoints import update
from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.v1 import inference_pb2 as pb
from jaxllm.v1.inference_pb2_grpc import AdminServiceStub
from tests.engine.simulator import SimulatedExecutor
from tests.llm.training import trained
from tests.server import harness
from tests.server.harness import PATIENCE, in_process, refused, wait_for
from tests.tiny_models import reference_model

ADMIN = {"enable_admin_api": True, "admin_key": "boss"}
AS_ADMIN = {"metadata": [("authorization", "Bearer boss")]}
PROMPT = list(range(5, 45))
ROUTES = [
    *(("POST", path) for path in ("sleep", "wake_up", "pause", "resume")),
    *(("POST", "update_weights_from_disk"), ("GET", "is_sleeping"), ("GET", "is_paused")),
]


def call(server, path, /, key="boss", method="POST", **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    how = {"headers": headers, "json": body or None, "timeout": PATIENCE, "trust_env": False}
    return httpx.request(method, f"{server.url}/{path}", **how)


def update_from(server, folder):
    return call(server, "update_weights_from_disk", model_path=str(folder))


def complete(server):
    return call(server, "v1/completions", None, prompt=PROMPT, max_tokens=2)


def assert_serves(server, folder):
    response = server.stub.Generate(harness.scored(PROMPT, 4))
    harness.assert_matches(PROMPT, response, reference_model(folder))


@pytest.fixture(scope="module")
def client(tiny):
    with Client.in_thread(Frontend(resolve(EngineOptions(model=tiny(), max_model_len=64)))) as one:
        yield one


@pytest.fixture(scope="module")
def server(client):
    with in_process(client, **ADMIN) as server:
        yield server


@pytest.mark.parametrize("api_keys", [(), ("user",)])
def test_no_other_key_opens_the_admin_routes(api_keys):
    with in_process(None, api_key=api_keys, root_path="/llm", **ADMIN) as server:
        for method, path in ROUTES:
            for key, prefix in ((None, ""), ("user", ""), ("user", "llm/"), ("bos", "")):
                assert call(server, prefix + path, key, method).status_code == 401
            assert call(server, path, "boss", method).status_code in (400, 503)  # still loading
        for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods:
            send = server.channel.unary_unary(f"/jaxllm.v1.AdminService/{method.name}")
            for metadata in ([], [("authorization", "Bearer user")]):
                refused(grpc.StatusCode.UNAUTHENTICATED, send, b"", metadata=metadata)
            refused(grpc.StatusCode.UNAVAILABLE, send, b"", **AS_ADMIN)
        assert call(server, "v1/models", "boss", "GET").status_code == (401 if api_keys else 503)


def test_without_the_flag_there_are_no_admin_routes(monkeypatch):
    monkeypatch.setenv("JAXLLM_ADMIN_KEY", "boss")
    with in_process(None) as server:
        assert {call(server, path, "boss", method).status_code for method, path in ROUTES} == {404}
        sleep = AdminServiceStub(server.channel).Sleep
        refused(grpc.StatusCode.UNAUTHENTICATED, sleep, pb.SleepRequest(), **AS_ADMIN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_admin_api": True}, "needs a key of its own"),
        ({"enable_admin_api": True, "api_key": ["boss"]}, "needs a key of its own"),
        (ADMIN | {"admin_key": ""}, "needs a key of its own"),
        (ADMIN | {"admin_key": "${KEY}"}, "needs a key of its own"),
        (ADMIN | {"api_key": ["user", "boss"]}, "also a client's"),
        ({"admin_key": "boss"}, "needs --enable-admin-api"),
    ],
)
def test_the_server_refuses_to_start_without_a_key_of_its_own(options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        ServerOptions(**options)
    assert "boss" not in str(caught.value) + repr(ServerOptions(**ADMIN))


@pytest.mark.slow
def test_a_served_model_sleeps_and_wakes_with_new_weights(tiny, tmp_path):
    flags = "--enable-admin-api", "--max-model-len=64", "--enforce-eager"
    with harness.serving(tmp_path, tiny(), *flags, env={"JAXLLM_ADMIN_KEY": "boss"}) as server:
        assert_serves(server.ready(), tiny())
        assert call(server, "sleep?level=2").status_code == 200
        assert call(server, "is_sleeping", method="GET").json() == {"is_sleeping": True}
        assert complete(server).status_code == 503
        assert call(server, "health", None, "GET").status_code == 200
        admin, folder = AdminServiceStub(server.channel), str(tiny(edit=trained))
        assert admin.WakeUp(pb.WakeUpRequest(tags=["weights"]), **AS_ADMIN).is_sleeping
        admin.UpdateWeights(pb.UpdateWeightsRequest(model_path=folder), **AS_ADMIN)
        assert call(server, "wake_up?tags=kv_cache").status_code == 200
        assert_serves(server, tiny(edit=trained))
        assert admin.Pause(pb.PauseRequest(keep_requests=True), **AS_ADMIN).is_paused
        assert admin.Sleep(pb.SleepRequest(), **AS_ADMIN).is_sleeping
        admin.WakeUp(pb.WakeUpRequest(), **AS_ADMIN)
        assert admin.Resume(pb.ResumeRequest(), **AS_ADMIN) == pb.EngineState()
        assert_serves(server, tiny(edit=trained))
        assert "boss" not in server.log


@pytest.mark.slow
def test_bad_calls_change_nothing(server, tiny, tmp_path):
    cut = shutil.copytree(tiny(edit=trained), tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    reference_model(tiny(edit=trained)).save_pretrained(tmp_path / "half", max_shard_size="200KB")
    for name in (tmp_path / "half").glob("model*"):  # the index is written last
        if not name.name.startswith("model-00001"):
            name.unlink()
    assert "has only 1 of its" in update_from(server, tmp_path / "half").text
    for folder in (cut.parent, tmp_path / "absent", tmp_path, "relative"):
        assert update_from(server, folder).status_code == 400
    for path in ("sleep?level=3", "sleep?levle=2", "pause?mode=abort", "wake_up?tags=all"):
        assert call(server, path).status_code == 400
    assert call(server, "update_weights_from_disk", path="/").status_code == 400
    assert_serves(server, tiny())


@pytest.mark.slow
def test_an_update_that_fails_halfway_serves_nothing_until_it_is_whole(server, tiny, monkeypatch):
    load, loaded = update.load_weight, []

    def failing(*arguments):
        loaded.append(arguments)
        if len(loaded) > 9:
            raise ConfigError("The disk has gone.")
        return load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(update, "load_weight", failing)
        assert "The disk has gone" in update_from(server, tiny(edit=trained)).text
    assert complete(server).status_code == 500
    assert call(server, "pause?mode=keep").json() == {"status": "paused"}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(assert_serves, server, tiny(edit=trained))
        wait_for(lambda: server.client.stats().num_waiting)
        assert "stays paused" in call(server, "resume").text
        assert update_from(server, tiny(edit=trained)).status_code == 200
        assert call(server, "resume").status_code == 200
        waiting.result()
    assert update_from(server, tiny()).status_code == 200


def test_replicas_that_differ_serve_nothing(tiny):
    def refuse(_):
        raise RequestError("No weight was updated.")

    executors = [SimulatedExecutor(), SimulatedExecutor()]
    executors[0].prepare_update, executors[1].prepare_update = lambda _: dict, refuse
    options = EngineOptions(model=tiny(), max_model_len=64, data_parallel_size=2)
    client = Client.in_thread(
        Frontend(resolve(options)), create_executor=lambda config, **_: executors[config.replica]
    )
    with client, in_process(client, **ADMIN) as server:
        assert update_from(server, "/new").status_code == 400
        assert complete(server).status_code == 503
        executors[1].prepare_update = executors[0].prepare_update
        assert update_from(server, "/new").status_code == 200
        assert complete(server).status_code == 200


@pytest.mark.parametrize(("refusing", "status"), [([1], 503), ([0, 1], 200)])
def test_after_a_refused_sleep_the_server_is_asleep_if_any_replica_is(tiny, refusing, status):
    def refuse(**_):
        raise RequestError("The weights need more host memory.")

    executors = [SimulatedExecutor(), SimulatedExecutor()]
    for replica, executor in enumerate(executors):
        executor.sleep = refuse if replica in refusing else dict
        executor.wake_up = list
    options = EngineOptions(model=tiny(), max_model_len=64, data_parallel_size=2)
    client = Client.in_thread(
        Frontend(resolve(options)), create_executor=lambda config, **_: executors[config.replica]
    )
    with client, in_process(client, **ADMIN) as server:
        assert call(server, "sleep").status_code == 400
        assert call(server, "is_sleeping", method="GET").json() == {"is_sleeping": status == 503}
        assert complete(server).status_code == status
        assert call(server, "wake_up").status_code == 200
        assert complete(server).status_code == 200
