"""Which weights a `LoRARequest` gets, on an executor whose tokens reveal them."""

import logging
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from jaxllm import LLM, GenerationError, LoRARequest, RequestError, SamplingParams
from jaxllm.launch import Client
from jaxllm.progress import log
from tests.config.fake_hub import REPO
from tests.config.test_hub import hub  # noqa: F401
from tests.launch.conftest import folder  # noqa: F401
from tests.launch.parrot import BASE, WEIGHTS, Parrot, write_adapter

PROMPT = list(range(1, 10))
ONE = SamplingParams(max_tokens=1)


class ParrotLLM(LLM):
    def __init__(self, model, **options):
        def create(config, *, warm_up):
            self.parrot = Parrot(config, warm_up=warm_up)
            return self.parrot

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Client, "in_thread", partial(Client.in_thread, create_executor=create))
            super().__init__(model, load_format="dummy", skip_tokenizer_init=True, **options)

    def run(self, *loras):
        return self.generate([PROMPT] * len(loras), ONE, lora_request=loras, use_tqdm=False)

    def said(self, *loras):
        return [output.outputs[0].token_ids[0] for output in self.run(*loras)]

    def held(self):
        return self.parrot.settled(self._client)


@pytest.fixture
def llm(folder):  # noqa: F811
    with ParrotLLM(folder, enable_lora=True, max_loras=2) as llm:
        yield llm


@pytest.fixture
def lora(tmp_path):
    def request(token, name=None, id_=None, **extras):
        path = write_adapter(tmp_path / str(token), token)
        return LoRARequest(name or f"acme/{token}", id_ or token, path, **extras)

    return request


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog


def test_an_unchanged_adapter_is_read_once_and_keeps_its_cached_prefix(llm, lora, logged):
    first = lora(1)
    assert llm.said(*[first] * 3) == [1] * 3
    [output] = llm.run(LoRARequest(first.name, first.adapter_id, Path(first.path)))
    assert output.num_cached_tokens == 8 and output.lora_request == first
    assert llm.parrot.reads.qsize() == logged.text.count("Loading adapters ...") == 1


@pytest.mark.parametrize("change", ["id", "path", "name and path", "files", "load_inplace"])
def test_a_changed_adapter_supersedes_the_old_one(llm, lora, change):
    old, bystander = lora(1, "x", 1), lora(9)
    assert llm.said(old, bystander) == [1, 9]
    if change == "files":
        write_adapter(Path(old.path), 2)
    new, token = {
        "id": (LoRARequest("x", 2, old.path), 1),
        "path": (lora(3, "x", 1), 3),
        "name and path": (lora(4, "y", 1), 4),
        "files": (old, 2),
        "load_inplace": (LoRARequest("x", 1, old.path, load_inplace=True), 1),
    }[change]
    [output] = llm.run(new)
    assert (output.outputs[0].token_ids, output.num_cached_tokens) == ([token], 0)
    assert llm.held() == [token, 9]


def test_adapters_of_one_call_may_share_a_name_or_an_id(llm, lora, folder):  # noqa: F811
    loras = [lora(1, "x", 1), lora(2, "x", 2), lora(3, "y", 1), lora(4, str(folder))]
    assert llm.said(*loras) == [1, 2, 3, 4]
    assert llm.said(loras[0]) == [1] and llm.said(*loras) == [1, 2, 3, 4]
    assert llm.parrot.reads.qsize() == 4


def test_a_stream_keeps_its_adapter_until_it_has_run(llm, lora):
    request = lora(1)
    stream = llm.stream(PROMPT, ONE, lora_request=request)
    write_adapter(Path(request.path), 2)
    assert llm.said(request) == [2]
    assert [delta.token_ids for delta in stream] == [[1]]
    assert llm.held() == [2]


def test_a_deleted_folder_leaves_its_adapter_working_but_a_spoilt_one_does_not(llm, lora):
    deleted, spoilt = lora(1), lora(2)
    llm.run(deleted, spoilt)
    shutil.rmtree(deleted.path)
    write_adapter(Path(spoilt.path), "half written")
    with pytest.raises(RequestError, match="broken"):
        llm.run(spoilt)
    assert llm.said(deleted) == llm.held() == [1]


def test_a_relative_path_follows_the_working_directory(llm, tmp_path, monkeypatch):
    for token in (1, 2):
        write_adapter(tmp_path / str(token) / "adapter", token)
        monkeypatch.chdir(tmp_path / str(token))
        assert llm.said(LoRARequest("x", 1, "./adapter")) == [token]


def test_the_hub_is_asked_only_by_the_first_call(llm, hub):  # noqa: F811
    hub.push({"adapter_config.json": b"{}", WEIGHTS: b"7"})
    assert llm.said(LoRARequest("x", 1, REPO)) == [7]
    hub.push({"adapter_config.json": b"{}", WEIGHTS: b"8"})
    hub.requests.clear()
    assert llm.said(LoRARequest("x", 1, REPO)) == [7] and hub.requests == []
    assert llm.said(LoRARequest("x", 2, REPO)) == [8]


def test_broken_adapters_fail_only_their_own_requests(llm, lora, tmp_path, logged):
    good = [None, *map(lora, range(1, 6))]
    missing, broken = LoRARequest("gone", 6, tmp_path / "gone"), lora("bad", id_=7)
    with pytest.raises(GenerationError, match=r"3 of 9 requests.*index 0.*gone") as caught:
        llm.run(missing, *good, broken, broken)
    first, *outputs, eighth, ninth = pickle.loads(pickle.dumps(caught.value)).outputs
    assert first is eighth is ninth is None
    assert [output.outputs[0].token_ids[0] for output in outputs] == [BASE, 1, 2, 3, 4, 5]
    assert [output.lora_request for output in outputs] == good
    assert [record.levelname for record in logged.records].count("WARNING") == 2

    for call in (llm.generate, llm.stream):
        with pytest.raises(RequestError, match="'acme/bad' is broken"):
            call(PROMPT, lora_request=broken)
    write_adapter(Path(broken.path), 8)
    assert llm.said(broken) == [8]


def test_threads_share_one_load(llm, lora):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(llm.said, [lora(1)] * 16)) == [[1]] * 16
    assert llm.parrot.reads.qsize() == 1


def test_without_enable_lora_the_whole_call_is_refused(folder, lora):  # noqa: F811
    with ParrotLLM(folder) as llm:
        assert llm.said(None) == [BASE]
        with pytest.raises(RequestError, match="enable_lora=True"):
            llm.run(None, lora(1))


def test_lora_request_is_one_for_all_or_one_each(llm, lora):
    for given, message in [
        ([lora(1)], "1 entries for 2 prompts"),
        (lora(1).path, r"must be a jaxllm\.LoRARequest"),
        ([lora(1), "x"], r"must be a jaxllm\.LoRARequest"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate([PROMPT] * 2, lora_request=given)
    outputs = llm.generate([PROMPT] * 2, ONE, lora_request=lora(1))
    assert [output.outputs[0].token_ids for output in outputs] == [[1], [1]]


@pytest.mark.parametrize(
    "wrong",
    [
        {"lora_name": ""},
        {"lora_name": 1},
        {"lora_int_id": 0},
        {"lora_int_id": "1"},
        {"lora_path": ""},
        {"lora_path": None},
        {"base_model_name": []},
        {"load_inplace": "yes"},
        {"tensorizer_config_dict": {"a": 1}},
    ],
    ids=str,
)
def test_a_bad_field_is_refused_by_name(wrong):
    good = {"lora_name": "x", "lora_int_id": 1, "lora_path": "p", "tensorizer_config_dict": None}
    assert LoRARequest(**good) == LoRARequest("x", 1, "p")
    with pytest.raises(RequestError, match=min(wrong)):
        LoRARequest(**good | wrong)
