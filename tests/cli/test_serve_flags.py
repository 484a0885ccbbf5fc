"""The flags and variables of `serve`, as vLLM's users write them."""

import json
import logging
import os
import shlex

import pytest
import yaml

from jaxllm.cli import build_parser, serve
from jaxllm.cli.vllm_table import GROUPS
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_weights
from jaxllm.models.resolve import resolve
from jaxllm.progress import log
from jaxllm.server.options import LoraModule, ServerOptions
from jaxllm.types import neutral
from jaxllm.types.errors import JaxllmError
from tests.server.harness import ROOT

PARSER = build_parser()
SECRET = "sk-hush"
CONFIG = """\
# Production
model: acme/café
port: 8001

served-model-name:
  - llama
  - 1.10
api-key: 0123
max_model_len: 32_768
max-num-batched-tokens: 8K
revision:
enable-lora: true
enable-prefix-caching: false
disable-log-requests: false
allowed-origins: '["https://a.example"]'
lora-modules:
  - sql=./sql
  - {name: law, path: ./law}
hf-overrides:
  text_config: {floor_scale: 4096}
limit-mm-per-prompt.image: 2
compilation-config: {mode: 3}
chat-template: |
  {{ messages }}
  ü
"""
FROM_CONFIG = (
    EngineOptions(
        model="acme/café",
        max_model_len=32768,
        max_num_batched_tokens=8192,
        enable_lora=True,
        enable_prefix_caching=False,
        hf_overrides={"text_config": {"floor_scale": 4096}},
        limit_mm_per_prompt={"image": 2},
        chat_template="{{ messages }}\nü\n",
    ),
    ServerOptions(
        port=8001,
        served_model_name=["llama", "1.10"],
        api_key=["0123"],
        allowed_origins=["https://a.example"],
        lora_modules=[LoraModule("sql", "./sql"), LoraModule("law", "./law")],
    ),
)


def read(line):
    return serve.read_options(PARSER.parse_args(["serve", *shlex.split(line)]))


def refusal(line):
    with pytest.raises(JaxllmError) as caught:
        read(line)
    return str(caught.value)


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture
def config(tmp_path):
    def flag(text, encoding="utf-8"):
        (tmp_path / "serve.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path}/serve.yaml"

    return flag


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--served-model-name a b --api_key=k", {"served_model_name": ["a", "b"], "api_key": "k"}),
        ("--enable-log-requests --disable-log-requests", {}),
        ("--disable-log-requests --enable-log-requests", {"enable_log_requests": True}),
        ("--no-disable-log-requests", {"enable_log_requests": True}),
        ("--disable-log-stats", {"disable_log_stats": True}),
        ("""--allowed-origins '["a", "b"]'""", {"allowed_origins": ["a", "b"]}),
        ("--allowed-methods GET POST", {"allowed_methods": ["GET", "POST"]}),
        ("--default-chat-template-kwargs.a false", {"default_chat_template_kwargs": {"a": False}}),
        ("--reasoning-parser '' --ssl-certfile None --root-path=", {}),
        ("--shutdown-timeout 0", {"shutdown_timeout": 0}),
    ],
)
def test_server_flags_become_server_options(line, expected):
    assert read(f"m {line}") == (EngineOptions(model="m"), ServerOptions(**expected))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--quantization None --revision ''", {}),
        ("--language-model-only", {"language_model_only": True}),
        ("--hf-overrides.a+ x --hf-overrides.a+=y,z", {"hf_overrides": {"a": ["x", "y", "z"]}}),
        # --quantization-config and --max-num-scheduled-tokens do not get in the way.
        ("--quant fp8 --max-num-s 4", {"quantization": "fp8", "max_num_seqs": 4}),
    ],
)
def test_engine_flags_become_engine_options(line, expected):
    assert read(line)[0] == EngineOptions(**expected)


@pytest.mark.parametrize(
    ("line", "grpc_port"),
    [
        ("", 50051),
        ("--port 8001", 50052),
        ("--port 80", 42131),
        ("--port 23484", 65535),
        ("--port 23485", 0),
        ("--port 0", 0),
        ("--port 8001 --grpc-port 50051", 50051),
    ],
)
def test_the_grpc_port_follows_the_http_port(line, grpc_port):
    assert read(line)[1].grpc_port == grpc_port


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("--swap-space 16", "--swap-space"),
        ("--enable_chunked_prefill", "--enable-chunked-prefill"),
        ("--no-async-scheduling", "--no-async-scheduling"),
        ("-O3", "--optimization-level"),
        ("-O 2", "--optimization-level"),
        ("-cc.mode=3 -cc.cudagraph_mode FULL", "--compilation-config"),
        ("--cudagraph-capture-sizes 1 2 4", "--cudagraph-capture-sizes"),
        ("-pcp 2 --prefill-context-parallel-size=1", "--prefill-context-parallel-size"),
        ("--cpu-offload-gb 0.0", "--cpu-offload-gb"),
        ("--spec-model None", "--spec-model"),
        ("--structured-outputs-config.backend xgrammar", "--structured-outputs-config"),
        ("--no-enable-elastic-ep", "--no-enable-elastic-ep"),
        ("--guided-decoding-backend xgrammar", "--guided-decoding-backend"),
        ("--guided-decoding-backend xgrammar:no-fallback", "--guided-decoding-backend"),
        ("--enable-log-outputs", "--enable-log-outputs"),
        ("--log-config-file log.json", "--log-config-file"),
        ("--ssl-ca-certs ca.pem", "--ssl-ca-certs"),
        ("--use-fp64-gumbel", "--use-fp64-gumbel"),
        ("--fail-on-environ-validation", "--fail-on-environ-validation"),
        ("--mm-encoder-fp8-scale-save-path scales.json", "--mm-encoder-fp8-scale-save-path"),
        ("--fingerprint-mode full", "--fingerprint-mode"),
    ],
)
def test_a_flag_without_meaning_changes_nothing_and_gets_one_line(logged, line, flag):
    assert read(f"m {line}") == (EngineOptions(model="m"), ServerOptions())
    assert [message.partition(" has no effect. ")[0] for message in logged.messages] == [flag]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-pcp 2", "--prefill-context-parallel-size can only be 1. There is no context"),
        ("-n 2 -tp 2 --node-r 1", "above 0 needs --headless"),
        ("--headless", "must not have it"),
        ("-dpr 2", "starts all --data-parallel-size replicas"),
        ("--spec-method ngram", "in --speculative-config"),
        ("--max-logprobs 21", "from 0 to 20"),
        ("--max-logprobs -1", "from 0 to 20"),
        ("--ssl-cert-reqs 2", "Client certificates"),
        ("--middleware a.b --middleware c.d", "--middleware is not supported"),
        ("--rope-scaling '{\"factor\": 4}'", "--hf-overrides"),
        (
            "--structured-outputs-config.reasoning_parser qwen3 "
            "--structured-outputs-config.backend auto",
            "--reasoning-parser",
        ),
        ("--ssl-ca-certs ca.pem --ssl-cert-reqs 1", "Client certificates"),
        ("--guided-decoding-backend xgrammar:disable-any-whitespace", "no option but"),
        ("m --served-model-name a '--api-key k'", "two words"),
        ("m ' --port' 1", "two words"),
        ("'--port 1'", "two words"),
        ("m --enforce-eager False", "--no-FLAG"),
        ("m --api-key '${KEY}'", "nothing has expanded"),
        ("m --api-key '$(API_KEY)'", "nothing has expanded"),
        ("--default-chat-template-kwargs.enable-thinking false", "underscores"),
        ("""--default-chat-template-kwargs '{"enable_thinking": "false"}'""", "takes for true"),
        ("--allowed-origins https://a.example,https://b.example", "has a comma"),
        ("--max-model-len -2", "--max-model-len"),
        ("--port 9 --grpc-port 9", "both 9"),
        ("--port -1", "--port"),
        ("--shutdown-timeout nan", "seconds"),
        ("--step-timeout 0", "seconds"),
        ("--ssl-keyfile k.pem", "needs --ssl-certfile"),
        ("--enable-auto-tool-choice", "needs --tool-call-parser"),
        ("--tool-call-parser jamba", "gemma4, glm45, glm47, hermes"),
        ("--reasoning-parser granite", "qwen3"),
        ("--allowed-origins [1]", "list of strings"),
        ("--served-model-name ''", "blank"),
        ("--served-model-name a acme/model", "Put MODEL before"),
        ("--allowed-origins '[\"*\"]' acme/model", "Put MODEL before"),
        ("--ignore-patterns 'original/*' acme/model", "Put MODEL before"),
        ("--enable-lora --lora-target-modules q_proj acme/model", "Put MODEL before"),
        ("m --served-model-name a --enable-lora --lora-modules a=x", "own name"),
        ("m --served-model-name a --enable-lora --lora-modules m=x", "own name"),
        ("m --api-key ''", "empty"),
        ("--config a.yaml --config b.yaml", "twice"),
        ("--config absent.yaml", "Cannot read absent.yaml"),
    ],
)
def test_refusals_give_the_reason(line, message):
    assert message in refusal(line)


def test_all_refusals_come_at_once_and_alone(logged):
    lines = refusal("-pcp 2 --swap-space 4 --uds /a").splitlines()
    assert [line.split()[0] for line in lines] == ["--prefill-context-parallel-size", "--uds"]
    assert not logged.messages


def test_every_flag_of_the_table_parses_and_is_answered(logged):
    for group in GROUPS:
        for flag in group.flags:
            for option in flag.option_strings:
                line = f"m {option}" + " 9:9" * (flag.takes != "nothing")
                logged.clear()
                answer = refusal(line) if group.refused else read(line) and logged.text
                assert flag.option_strings[0] in answer and group.reason in answer


def test_serve_takes_every_neutral_value_that_llm_takes():
    for name, values in neutral.ENGINE.items():
        for value in [None] if values is neutral.ANY else values:
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                read(f"m --{'' if value else 'no-'}{flag}")
            elif value is not None:
                read(f"m --{flag}={value if isinstance(value, str) else json.dumps(value)}")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_file_reads_alike_however_it_was_saved(config, logged, encoding, newline):
    assert read(config(f"\n{CONFIG}".replace("\n", newline), encoding)) == FROM_CONFIG
    assert "--compilation-config has no effect" in logged.text


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (
            "max-model-len: 0100\nport: 0100\nseed: -010",
            "--max-model-len 100 --port 100 --seed -10",
        ),
        ("max-model-len: 1.048576e+06", "--max-model-len 1048576"),
        ("gpu-memory-utilization: 9e-1", "--gpu-memory-utilization 0.9"),
        ("hf-overrides:\n  rope_theta: 1e6", "--hf-overrides.rope_theta 1000000.0"),
        ("override-generation-config: {min_p: 1e-2}", "--override-generation-config.min_p 0.01"),
        ("hf-overrides.a: 1.5E3", "--hf-overrides.a 1500.0"),
        ("hf-overrides: {a: [0100, .5, 32_768]}", "--hf-overrides.a '[100, 0.5, 32768]'"),
        (
            "hf-overrides: {a: [1:30, 0x10, 2024-7-6 1:00:00, 2024-13-01, .inf, =, 'no', '1']}",
            "--hf-overrides.a+ '1:30,0x10,2024-7-6 1:00:00,2024-13-01,.inf,=,no,1'",
        ),
        ("hf-overrides: {on: True, 1.10: ~}", """--hf-overrides '{"on": true, "1.10": null}'"""),
        ("hf-overrides: {<<: {a: 1, b: 1}, b: 2}", "--hf-overrides.a 1 --hf-overrides.b 2"),
        ("hf-overrides: {a: [yes, No, ON, off]}", "--hf-overrides.a '[true, false, true, false]'"),
        ("served-model-name: [010, no]", f"{EngineOptions().model} --served-model-name 010 no"),
        ("hf-overrides.a+: [x, y]", "--hf-overrides.a+ x,y"),
        ("revision: 2024-13-01\nresponse-role: no", "--revision 2024-13-01 --response-role no"),
        ("enforce-eager: yes\ngrpc: Off", "--enforce-eager --no-grpc"),
    ],
)
def test_a_value_in_a_config_file_reads_as_on_the_command_line(config, text, line):
    assert repr(read(config(text))) == repr(read(line))


def test_json_is_a_config_file_too(config):
    text = json.dumps({"model": "m", "port": 1, "api_key": ["a", "b"]}, indent=2)
    expected = EngineOptions(model="m"), ServerOptions(port=1, api_key=["a", "b"])
    assert read(config(text, "utf-16")) == expected


@pytest.mark.parametrize("line", ["other {flags} {config}", "{config} --model other {flags}"])
def test_a_flag_replaces_the_whole_value_in_the_file(config, line):
    flags = "--served-model-name x --enable-prefix-caching --hf-overrides.a 1 --port 8002"
    engine, server = read(line.format(flags=flags, config=config(CONFIG)))
    assert (engine.model, engine.hf_overrides) == ("other", {"a": 1})
    assert (server.served_model_name, server.grpc_port) == (("x",), 50053)
    assert engine.enable_prefix_caching and engine.max_model_len == 32768


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a flag on each line"),
        ("- port", "a flag on each line"),
        ("port: 1\nmax-modl-len: 8", "line 2: unknown flag '--max-modl-len' (did you mean"),
        ("config: other.yaml", "cannot name another"),
        ("help: true", "unknown flag"),
        ("port: many", "line 1: argument --port"),
        ("port: 1\n\nport: 2", "line 3: --port is on line 1 too"),
        ("enforce-eager: maybe", "true or false"),
        ("model: [a, b]", "one value"),
        ("hf-overrides:\n\ta: 1", "line 2"),
        ("hf-overrides: &a {b: *a}", "not plain data"),
        ("model: !!python/name:os.getcwd", "not plain data"),
        ("prefill-context-parallel-size: 2", "no context parallelism"),
        ("api-key:", "empty"),
        ("api-key: []", "empty"),
        ("api-key: [null]", "empty"),
        ("max-model-len: 0x10", "'0x10' is not a whole number"),
        ("shutdown-timeout: 1:30", "'1:30'"),
        ("hf-overrides: {a: 1, a: 2}", "'a' is there twice"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(config, text, message):
    assert message in refusal(config(text))


def test_the_flag_comes_first_then_our_variable_then_vllms(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs\n")  # as a mounted secret often ends
    monkeypatch.setenv("JAXLLM_API_KEY", "")
    assert read("m")[1].api_key == ("theirs",)
    monkeypatch.setenv("JAXLLM_API_KEY", "ours")
    assert read("m")[1].api_key == ("ours",)
    assert read("m --api-key a b")[1].api_key == ("a", "b")


def test_no_message_holds_a_key(config, monkeypatch):
    messages = [
        repr(read(f"m --api-key {SECRET}")),
        *(refusal(f"m {flag}={SECRET}") for flag in ("--a", "--apikey", "--kv-transfer-config")),
        refusal(f"m --api-key {SECRET}é"),
        refusal(f"--api-key {SECRET} m"),
        *(refusal(f"m '{flag} {SECRET}'") for flag in ("--api-key", "--apikey")),
        *(refusal(config(f"api-key: {start}{SECRET}")) for start in "*!'[@"),
        refusal(config(f"api_kee: {SECRET}")),
        refusal(config(f"api-key:{SECRET}")),
    ]
    monkeypatch.setenv("VLLM_API_KEY", f"{SECRET}\tx")
    messages.append(refusal("m"))
    assert "VLLM_API_KEY" in messages[-1]
    assert not [message for message in messages if "hush" in message]


@pytest.mark.parametrize(("value", "token"), [("hf_a", "hf_a"), ("", "saved"), ("True", "saved")])
def test_hf_token_flag_sets_the_hubs_variable(monkeypatch, value, token):
    from huggingface_hub import get_token

    monkeypatch.setitem(os.environ, "HF_TOKEN", "saved")
    read(f"m --hf-token {value}")
    assert get_token() == token


def test_the_manifest_and_the_image_make_a_command_that_the_probes_can_reach():
    entrypoint = (ROOT / "deploy/Dockerfile").read_text().rpartition("ENTRYPOINT")[2]
    _, deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    _, server = read(shlex.join([*json.loads(entrypoint)[2:], *container["args"]]))
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (server.host, ports) == ("0.0.0.0", {"http": server.port, "grpc": server.grpc_port})
    waiting = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert waiting + server.shutdown_timeout < pod["terminationGracePeriodSeconds"]


def test_the_only_parser_plugin_that_is_accepted_is_one_that_is_built_in():
    line = "acme/model --reasoning-parser nano_v3 --reasoning-parser-plugin "
    assert read(line + "./nano_v3_reasoning_parser.py")[1].reasoning_parser == "nano_v3"
    assert "can only be nano_v3_reasoning_parser.py" in refusal(line + "other.py")


@pytest.mark.parametrize("loader", ["fastsafetensors", "runai_streamer"])
def test_vllms_other_loaders_of_safetensors_read_the_same_files(model, loader):
    usual, other = (resolve(read(f"{model} --load-format {name}")[0]) for name in ("auto", loader))
    assert fetch_weights(other.options) == fetch_weights(usual.options)
