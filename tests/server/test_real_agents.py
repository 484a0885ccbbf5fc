"""Real agents run a loop of tool calls. The model's tokens are scripted, and all else is real.

JAXLLM_TEST_AGENTS names a folder that holds them, as CONTRIBUTING.md describes. Each runs in a
temporary folder that is also its home, with no variable of this process but PATH.
"""

import json
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from tests import harmony
from tests.server.agents import KEY, PARSERS, agent_server
from tests.server.harness import PATIENCE

FOLDER = Path(os.environ.get("JAXLLM_TEST_AGENTS", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER.name, reason="JAXLLM_TEST_AGENTS is not set"),
]

AGENTS_SDK = """
import asyncio, sys
from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)

@function_tool
def read(path: str) -> str:
    return open(path).read()

async def main():
    agent = Agent(name="Reader", instructions="Read.", model="m", tools=[read])
    if sys.argv[1] == "streamed":
        result = Runner.run_streamed(agent, "Go.")
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, "Go.", auto_previous_response_id=sys.argv[1] == "stored")
    print(result.final_output)

asyncio.run(main())
"""
CODEX = """
model = "m"
model_provider = "jaxllm"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false }}
model_providers.jaxllm = {{ name = "jaxllm", base_url = "{url}/v1", env_key = "JAXLLM_API_KEY" }}
"""
LAST_WORDS = "Both are fruit."
CONTEXT = 200_000  # a token is a byte
NOTES = {"a.txt": "Apples are red", "b.txt": "Bananas are yellow"}


def as_qwen3(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    return f"<think>\nHm.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


def as_qwen3_5(name, arguments):
    [(key, value)] = arguments.items()
    call = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"Hm.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


def as_harmony(name, arguments):
    return harmony.tokens(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.{name}<|message|>{json.dumps(arguments)}<|call|>"
    )


# By the name of a model's own template: its tool call parser, a turn with a call, and a last turn.
FORMATS = {
    "qwen3": ("hermes", as_qwen3, LAST_WORDS),
    "qwen3_5_think": ("qwen3_coder", as_qwen3_5, f"Hm.\n</think>\n\n{LAST_WORDS}"),
    "harmony": (
        None,
        as_harmony,
        harmony.tokens(f"<|channel|>final<|message|>{LAST_WORDS}<|return|>"),
    ),
}


@pytest.fixture(params=FORMATS)
def server(request, reciter_model, harmony_model, tmp_path_factory):
    parser, turn, last_turn = FORMATS[request.param]
    folder, engine, options = tmp_path_factory.mktemp("model"), {}, {}
    shutil.copytree(reciter_model if parser else harmony_model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    if parser:
        if not (templates := os.environ.get("JAXLLM_TEST_TEMPLATES")):
            pytest.skip("JAXLLM_TEST_TEMPLATES is not set")
        engine = {"chat_template": f"{templates}/{request.param}.jinja"}
        options = PARSERS | {"tool_call_parser": parser}
    with agent_server(folder, engine, **options) as server:
        server.turn, server.last_turn = turn, last_turn
        yield server


def reads_both_notes(server, folder, call, command, **env):
    """Run an agent whose model reads a file in each of two turns, and check the prompts."""
    for name, text in NOTES.items():
        (folder / name).write_text(text)
    server.model.will_say(*(server.turn(*call(name)) for name in NOTES), server.last_turn)
    done = subprocess.run(
        command,
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)} | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stdout.strip()) == (0, LAST_WORDS), done.stderr
    prompts = server.prompts()
    assert len(prompts) == 3
    for (before, after), text in zip(pairwise(prompts), NOTES.values(), strict=True):
        assert after.startswith(before)  # so all of it is a hit
        assert text in after[len(before) :] and "Hm." in after[len(before) :]


@pytest.mark.parametrize("mode", ["whole", "streamed", "stored"])
def test_the_openai_agents_sdk_runs_its_tools(server, tmp_path, mode):
    reads_both_notes(
        server,
        tmp_path,
        lambda name: ("read", {"path": name}),
        [FOLDER / "venv/bin/python", "-c", AGENTS_SDK, mode],
        OPENAI_BASE_URL=f"{server.url}/v1",
        OPENAI_API_KEY=KEY,
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )


def test_codex_runs_its_tools(server, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX.format(url=server.url))
    reads_both_notes(
        server,
        tmp_path,
        lambda name: ("exec_command", {"cmd": f"cat {name}"}),
        [FOLDER / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "Go."],
        JAXLLM_API_KEY=KEY,
    )


def test_claude_code_runs_its_tools(server, tmp_path):
    reads_both_notes(
        server,
        tmp_path,
        lambda name: ("Read", {"file_path": str(tmp_path / name)}),
        [FOLDER / "node_modules/.bin/claude", "--print", "--model", "m", "Go."],
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_API_KEY=KEY,
        ANTHROPIC_DEFAULT_HAIKU_MODEL="m",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
        DISABLE_ERROR_REPORTING="1",
        DISABLE_AUTOUPDATER="1",
    )
