"""--lora in `generate` and `chat`, and --lora-modules in `serve`."""

import json
import shlex
import shutil
import signal
from subprocess import PIPE

import pytest
from grpc import StatusCode

from jaxllm.cli import serve
from jaxllm.launch import Client
from jaxllm.server.options import LoraModule
from jaxllm.v1 import inference_pb2 as pb
from tests.cli.test_flags import parse
from tests.config.fake_hub import REPO, FakeHub
from tests.matching import reference_logits
from tests.server.harness import PATIENCE, listed, running, scored, serving
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

GREEDY = ["--temperature=0", "--max-tokens=12", "--ignore-eos"]
A, B = LoraModule("a", "x"), LoraModule("b", "y")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    """An adapter whose rank is over the default limit, but only in its rank_pattern."""
    return write_adapter(tmp_path_factory.mktemp("lora"), model, r=4, rank_pattern={"v_proj": 20})


@pytest.fixture(scope="module")
def expected(model, adapter):
    """The text with which peft answers a message."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    references = reference_with_adapter(model, adapter), reference_model(model)

    def answer(reference, text):
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for _ in range(12):
            ids.append(int(reference_logits(reference, ids)[-1].argmax()))
        return tokenizer.decode(ids[-12:], skip_special_tokens=True)

    def adapted(text):
        ours, base = (answer(reference, text) for reference in references)
        assert ours != base
        return ours

    return adapted


@pytest.fixture
def hub(adapter, tmp_path):
    """A hub that has the adapter. `env` points a process at it."""
    hub = FakeHub()
    hub.push({file.name: file.read_bytes() for file in adapter.iterdir()})
    hub.env = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"])
    hub.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    yield hub
    hub.stop()


@pytest.mark.slow
def test_generate_answers_every_prompt_with_the_adapter(jaxllm, engine, adapter, expected):
    flags = ["--lora", adapter, "--input=-", "--json", *GREEDY]
    result = jaxllm("generate", *engine, *flags, stdin=b"Why?\nHow?")
    texts = [json.loads(line)["outputs"][0]["text"] for line in result.out.split("\n")[:-1]]
    assert (result.status, texts) == (0, [expected("Why?"), expected("How?")])


@pytest.mark.slow
def test_chat_keeps_the_adapter_after_clear(jaxllm, engine, adapter, expected):
    result = jaxllm("chat", *engine, "--lora", adapter, *GREEDY, stdin=b"Why?\n/clear\nHow?")
    assert (result.status, result.out) == (0, f"{expected('Why?')}\n{expected('How?')}\n")


@pytest.mark.slow
def test_generate_takes_a_hub_id(engine, hub, expected):
    command = ["generate", *engine, "--lora", REPO, *GREEDY, "Why?"]
    with running(*command, env=hub.env, stdout=PIPE) as process:
        assert process.communicate(timeout=PATIENCE)[0].decode() == expected("Why?") + "\n"


@pytest.mark.slow
def test_serve_takes_a_hub_id_and_a_stalled_hub_holds_up_nothing(model, hub, tmp_path):
    flags = ["--enable-lora", "--max-lora-rank=20", "--enforce-eager", f"--lora-modules=a={REPO}"]
    env = hub.env | {"JAXLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serving(tmp_path, model, *flags, env=env) as server:
        assert listed(server.ready().stub) == {"a": REPO}
        hub.answering.clear()
        stalled = server.stub.LoadAdapter.future(pb.LoadAdapterRequest(name="b", source="acme/new"))
        assert server.stub.Generate(scored("Hi", 2, adapter="a")).usage.completion_tokens == 2
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert stalled.code() == StatusCode.UNAVAILABLE
    assert "Traceback" not in server.log


@pytest.mark.parametrize(("flags", "rank"), [([], 20), (["--max-lora-rank=64"], 64)])
def test_the_rank_is_the_adapters_unless_it_is_given(
    jaxllm, engine, adapter, monkeypatch, flags, rank
):
    def stop(frontend, **_):
        raise SystemExit(frontend.config.lora.max_rank)

    monkeypatch.setattr(Client, "in_thread", stop)
    with pytest.raises(SystemExit, match=f"^{rank}$"):
        jaxllm("generate", *engine, "--lora", adapter, *flags, "Hi")


@pytest.mark.parametrize(
    ("words", "modules"),
    [
        ("a=x b=y", [A, B]),
        ("a=x --lora_modules=b=y", [A, B]),
        ("'' a=x None", [A]),
        ("org/a_b=./lr=1e-4,r=8/", [LoraModule("org/a_b", "./lr=1e-4,r=8/")]),
        ("""'{"name": "a", "path": "x", "base_model_name": null}' b=y""", [A, B]),
        ("""'[{"name": "a", "path": "x"}, {"name": "b", "path": "y"}]'""", [A, B]),
        ("""'{"name": "=", "path": "x", "base_model_name": "m"}'""", [LoraModule("=", "x", "m")]),
    ],
)
@pytest.mark.parametrize(
    "line", ["serve m --lora-modules {} --enable-lora", "serve --lora-modules {} --enable-lora m"]
)
def test_lora_modules_parses_in_every_form(line, words, modules):
    engine, server = serve.read_options(parse(line.format(words)))
    assert (engine.model, list(server.lora_modules)) == ("m", modules)


@pytest.fixture
def refusal(jaxllm, no_loading, monkeypatch):
    monkeypatch.setattr(Client, "in_child_process", lambda *_: pytest.fail("the model was loaded"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def message(*args):
        result = jaxllm(*args)
        assert result.status in (1, 2) and result.out == ""
        (error,) = result.errors
        return error

    return message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve ./m --lora-modules a=./x", "--enable-lora"),
        ("serve ./m --enable-lora --lora-modules a=./x a=./y", "2 adapters named 'a'"),
        ("serve ./m --enable-lora --lora-modules ./m=./x", "model's own name"),
        ("serve --enable-lora --lora-modules a=./x ./m", "before the flags"),
        ("serve ./m --enable-lora --lora-modules =./x", "name must not be blank"),
        ("serve ./m --enable-lora --lora-modules a=", "path must not be blank"),
        ("serve ./m --enable-lora --lora-modules '{name: a}'", "not JSON"),
        ("""serve ./m --enable-lora --lora-modules '{"name": "a"}'""", "PATH"),
        ("""serve ./m --enable-lora --lora-modules '{"name": "a", "path": 3}'""", "path must"),
        ("""serve ./m --enable-lora --lora-modules '{"name":"a","path":"./x","r":1}'""", "like"),
        ("generate Hi --model ./m --lora ./x --no-enable-lora", "Keep one"),
        ("chat --model ./m --lora ''", "--lora must not be blank"),
    ],
)
def test_a_mistake_in_the_lora_flags_is_refused(refusal, line, message):
    assert message in refusal(*shlex.split(line))


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_a_bad_adapter_is_refused_before_the_weights_load(
    refusal, model, adapter, tmp_path, command
):
    def refused(folder, *flags):
        how = {
            "generate": ["Hi", f"--lora={folder}"],
            "chat": [f"--lora={folder}"],
            "serve": ["--port=0", "--enable-lora", f"--lora-modules=a={folder}"],
        }
        return refusal(command, f"--model={model}", *how[command], *flags)

    def altered(**settings):
        shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
        file = tmp_path / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings), "utf-16")
        return tmp_path

    assert "absent" in refused(tmp_path / "absent")
    assert "not a PEFT adapter" in refused(model)
    assert "--max-lora-rank 20" in refused(adapter, "--max-lora-rank=2")
    assert "DoRA" in refused(altered(use_dora=True))
    assert "limit is 256" in refused(altered(r=512, rank_pattern={}))
