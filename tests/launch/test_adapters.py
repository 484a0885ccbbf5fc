"""Loading adapters by name."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm.frontend import Frontend, Prompt
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.types.errors import AdapterExistsError, EngineError, RequestError, UnknownAdapterError
from jaxllm.types.lora import MAX_NAME_LENGTH
from jaxllm.types.sampling import SamplingParams
from tests.launch import fakes
from tests.launch.helpers import PATIENCE_SECONDS, run
from tests.launch.parrot import Parrot, write_adapter


def launch(folder, **options):
    config = resolve(fakes.options(folder, skip_tokenizer_init=True, **options))
    parrot = Parrot(config, warm_up=None)
    client = Client.in_thread(Frontend(config), create_executor=lambda *_, **__: parrot)
    client.parrot = parrot
    return client


@pytest.fixture
def client(folder):
    with launch(folder, enable_lora=True) as client:
        yield client
        client.parrot.may_read.set()


def said(client, name):
    params = SamplingParams(n=2, max_tokens=1)
    generation = client.frontend.start(Prompt([1]), params, client.adapters.get(name))
    [token] = {delta.token_ids[0] for _, delta in run(client, generation)}
    return token


def test_a_name_serves_only_what_was_last_loaded_under_it(folder, tmp_path):
    options = fakes.options(folder, skip_tokenizer_init=True, enable_lora=True)
    with Client.in_child_process(options, create_executor=Parrot) as client:
        adapters, path = client.adapters, write_adapter(tmp_path, 1)
        adapters.load("acme/x", path)
        assert said(client, "acme/x") == 1 and adapters.list() == [("acme/x", path)]
        adapters.unload("acme/x")
        assert adapters.list() == []
        for call in (adapters.get, adapters.unload):
            with pytest.raises(UnknownAdapterError, match="'acme/x'"):
                call("acme/x")
        adapters.load("acme/x", write_adapter(tmp_path, 2))
        assert said(client, "acme/x") == 2


def test_a_name_is_replaced_only_on_request_and_only_by_a_good_adapter(client, tmp_path):
    old, new, broken = (write_adapter(tmp_path / token, token) for token in ("1", "2", "bad"))
    client.adapters.load("x", old)
    with pytest.raises(AdapterExistsError, match="'x'"):
        client.adapters.load("x", new)
    for source in (broken, str(tmp_path / "missing"), str(tmp_path)):
        with pytest.raises(RequestError):
            client.adapters.load("x", source, replace=True)
    assert said(client, "x") == 1 and client.adapters.list() == [("x", old)]
    client.adapters.load("x", new, replace=True)
    assert said(client, "x") == 2 and client.parrot.settled(client) == [2]
    client.adapters.unload("x")
    assert client.parrot.settled(client) == []


@pytest.mark.parametrize(
    ("first_token", "replace", "errors", "winner"),
    [
        (1, False, [None, AdapterExistsError], 1),
        (1, True, [None, None], 2),
        ("bad", False, [RequestError, None], 2),
    ],
)
def test_two_loads_of_a_name_take_turns(client, tmp_path, first_token, replace, errors, winner):
    adapters, parrot = client.adapters, client.parrot
    parrot.may_read.clear()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(adapters.load, "x", write_adapter(tmp_path / "a", first_token))
        parrot.reads.get(timeout=PATIENCE_SECONDS)
        second = pool.submit(adapters.load, "x", write_adapter(tmp_path / "b", 2), replace=replace)
        listed_meanwhile = adapters.list()
        parrot.may_read.set()
    assert listed_meanwhile == []
    assert [load.exception() and type(load.exception()) for load in (first, second)] == errors
    assert said(client, "x") == winner and parrot.settled(client) == [winner]


@pytest.mark.parametrize("thread", [threading.main_thread, threading.current_thread])
def test_an_interrupted_load_leaves_nothing_behind(client, tmp_path, thread):
    """A signal to another thread wakes no wait, like one that comes just before the wait."""

    def interrupt():
        client.parrot.reads.get(timeout=PATIENCE_SECONDS)
        signal.pthread_kill(thread().ident, signal.SIGINT)

    client.parrot.may_read.clear()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            client.adapters.load("x", write_adapter(tmp_path, 1))
    finally:
        signal.signal(signal.SIGINT, previous)
        client.parrot.may_read.set()
    assert client.parrot.settled(client) == []
    client.adapters.load("x", tmp_path)
    assert said(client, "x") == 1


def test_bad_names_and_paths_are_refused(client, folder, tmp_path):
    path = write_adapter(tmp_path, 1)
    for name, source, message in [
        ("", path, "name must not be blank"),
        ("a\0", path, "NUL"),
        ("a" * (MAX_NAME_LENGTH + 1), path, f"at most {MAX_NAME_LENGTH}"),
        (str(folder), path, "base model's name"),
        ("x", " ", "path must not be blank"),
        ("x", "/a" * 10**6, "at most"),
    ]:
        with pytest.raises(RequestError, match=message):
            client.adapters.load(name, source)
    client.adapters.load("a" * MAX_NAME_LENGTH, path)
    with pytest.raises(UnknownAdapterError, match="one of") as caught:
        client.adapters.get("b" * 10**6)
    assert len(str(caught.value)) < 1000


def test_without_enable_lora_errors_name_the_flag(folder, tmp_path):
    with launch(folder) as client:
        with pytest.raises(RequestError, match="--enable-lora"):
            client.adapters.load("x", str(tmp_path / "never looked at"))
        with pytest.raises(UnknownAdapterError, match="--enable-lora"):
            client.adapters.get("x")


def test_a_closed_engine_loads_nothing(client, tmp_path):
    client.close()
    with pytest.raises(EngineError, match="closed"):
        client.adapters.load("x", write_adapter(tmp_path, 1))
