"""Models, adapters, tokens and the version."""

import pytest

import jaxllm
from jaxllm.server.options import LoraModule
from tests.launch.parrot import Parrot, write_adapter
from tests.server.harness import in_process
from tests.server.http.support import COMPLETIONS, engine_for, post, send, served
from tests.server.reciter import tokens
from tests.tiny_models import BOS

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def test_the_models_and_the_version_are_listed(api, reciter_model):
    cards = [(each.id, each.root, each.max_model_len) for each in api.openai.models.list()]
    assert cards == [(name, str(reciter_model), 4096) for name in ("m", "alias")]
    assert send(api, "GET", "/version").json == {"version": jaxllm.__version__}


def test_one_model_is_retrieved_as_it_is_listed(reciter_model):
    names = ["small", "org/name", "/models/a b"]
    with served(reciter_model, served_model_name=names) as api:
        assert list(map(api.openai.models.retrieve, names)) == list(api.openai.models.list())
        assert send(api, "GET", "/v1/models/org/name").json["id"] == "org/name"
        assert send(api, "GET", "/v1/models/org").refused(404)["param"] == "model"


def test_tokenize_and_detokenize_round_trip(api):
    ids = [BOS, *tokens("a é")]
    assert post(api, "/tokenize", model="m", prompt="a é", return_token_strs=True).json == {
        "count": 5,
        "max_model_len": 4096,
        "tokens": ids,
        "token_strs": ["<s>", "a", "Ġ", "Ã", "©"],
    }
    assert post(api, "/tokenize", prompt="a é", add_special_tokens=False).json["tokens"] == ids[1:]
    assert post(api, "/tokenize", prompt="a" * 5000).json["count"] == 5001
    assert post(api, "/detokenize", tokens=ids).json == {"prompt": "<s>a é"}
    assert post(api, "/tokenize").refused()["param"] == "prompt"
    assert "258" in post(api, "/detokenize", tokens=[259]).refused()["message"]
    assert post(api, "/detokenize", tokens=[7] * (2**20 + 1)).refused()["param"] == "tokens"
    post(api, "/tokenize", model="other", prompt="a").refused(404)
    post(api, "/detokenize", model="other", tokens=[7]).refused(404)


@pytest.fixture(scope="module")
def parrot(reciter_model):
    with engine_for(reciter_model, Parrot, enable_lora=True, max_model_len=64) as client:
        yield client


def test_model_picks_the_adapter_that_has_its_name_now(parrot, tmp_path, logged):
    first, second = (write_adapter(tmp_path / letter, *tokens(letter)) for letter in "AB")
    modules = [LoraModule("x", second, "alias")]
    with in_process(parrot, served_model_name=["m", "alias"], lora_modules=modules) as api:

        def said(model):
            answer = post(api, COMPLETIONS, model=model, prompt="Hi", max_tokens=2).json
            return answer["model"], answer["choices"][0]["text"]

        def cards():
            listed = send(api, "GET", "/v1/models").json["data"][2:]
            return [(each["id"], each["root"], each["parent"]) for each in listed]

        loaded = post(api, LOAD, lora_name="x", lora_path=first)
        assert loaded.text == "Success: LoRA adapter 'x' added successfully."
        assert (said("x"), said("m"), cards()) == (("x", "AA"), ("m", ""), [("x", first, "m")])
        assert "already" in post(api, LOAD, lora_name="x", lora_path=second).refused()["message"]
        post(api, LOAD, lora_name="x", lora_path=second, load_inplace=True)
        assert (said("x"), cards()) == (("x", "BB"), [("x", second, "alias")])

        assert post(api, UNLOAD, lora_name="x").status == 200 and cards() == []
        post(api, COMPLETIONS, model="x", prompt="Hi").refused(404)
        post(api, UNLOAD, lora_name="x").refused(404)
        assert post(api, LOAD, lora_name="x").refused()["param"] == "lora_path"
        post(api, LOAD, lora_name="x", lora_path=str(tmp_path / "missing")).refused()


def test_adapters_are_not_loaded_unless_the_operator_allows(api, parrot, tmp_path):
    fields = {"lora_name": "x", "lora_path": write_adapter(tmp_path, 7)}
    assert "--enable-lora" in post(api, LOAD, **fields).refused()["message"]
    with in_process(parrot, allow_adapter_updates=False) as closed:
        assert "RUNTIME_LORA_UPDATING" in post(closed, LOAD, **fields).refused(403)["message"]
        post(closed, UNLOAD, lora_name="x").refused(403)
