"""What an operator's flags keep from clients and out of the log."""

import json
import logging
import urllib.error
import urllib.request
from functools import partial

import pytest

from jaxllm import LLM, RequestError, SamplingParams
from jaxllm.launch import Client
from jaxllm.progress import log
from tests.server.harness import in_process
from tests.server.reciter import Reciter, reciting

PROMPT = "private words of thirty-three chr"


@pytest.fixture(scope="module")
def client(reciter_model):
    with reciting(reciter_model, max_logprobs=2) as client:
        yield client


@pytest.fixture
def logged(caplog, monkeypatch):
    """Every library's log, as an application that sets up logging would get it."""
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    caplog.set_level(logging.INFO)
    return caplog


def chat(server, content="Hi", **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
    headers = {"Content-Type": "application/json"}
    url = f"{server.url}/v1/chat/completions"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        answer = opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers))
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read().decode()


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_max_logprobs_is_enforced(client, call, name):
    with in_process(client) as server:
        most, more = (call(server, stream=False, max_tokens=1, **{name: n}) for n in (2, 3))
        assert most.outcome().status == 200
        status, message = more.outcome()
    assert status == 400 and f"{name} must be at most 2" in message


def test_max_logprobs_is_enforced_in_a_chat(client):
    with in_process(client) as server:
        assert chat(server, logprobs=True, top_logprobs=2)[0] == 200
        status, message = chat(server, logprobs=True, top_logprobs=3)
    assert status == 400 and "top_logprobs must be at most 2" in message


def test_max_logprobs_is_enforced_in_python(reciter_model, monkeypatch):
    monkeypatch.setattr(Client, "in_thread", partial(Client.in_thread, create_executor=Reciter))
    with LLM(reciter_model, load_format="dummy", max_logprobs=0) as llm:
        assert llm.generate("Hi", SamplingParams(logprobs=0))[0].outputs[0].logprobs
        with pytest.raises(RequestError, match="at most 0"):
            llm.generate("Hi", SamplingParams(logprobs=1))


def test_no_text_of_a_request_is_logged_at_info(client, call, logged, capfd):
    schema = {"type": "object", "properties": {"private": {"type": "string", "format": "private"}}}
    tool = {"type": "function", "function": {"name": "private", "parameters": schema}}
    options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    with in_process(client, enable_log_requests=True, **options) as server:
        assert call(server, PROMPT, max_tokens=7, stop=["private"]).outcome().status == 200
        assert call(server, PROMPT, model="private").outcome().status == 404
        assert chat(server, PROMPT, tools=[tool], user="private")[0] == 200
        assert chat(server, PROMPT, structured_outputs={"regex": "private("})[0] == 400
        assert chat(server, [{"type": "private"}])[0] == 400
    assert "max_tokens=7" in logged.text
    assert "private" not in logged.text + capfd.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "length", "shown"),
    [(PROMPT, 10, "'private wo' ..."), (PROMPT, 0, "'' ..."), ([7, 8, 9], 2, "[7, 8] ...")],
)
def test_debug_has_the_prompt_cut_to_max_log_len(client, call, logged, prompt, length, shown):
    logged.set_level(logging.DEBUG, log.name)
    with in_process(client, enable_log_requests=True, max_log_len=length) as server:
        call(server, prompt, max_tokens=1).outcome()
    (record,) = (each for each in logged.records if "prompt=" in each.message)
    assert record.levelno == logging.DEBUG and record.message.endswith(f"prompt={shown}")
