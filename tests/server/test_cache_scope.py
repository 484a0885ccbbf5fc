"""What one API key or salt has sent never shows in what another finds cached."""

import json
import logging
from contextlib import closing

import grpc
import openai
import pytest

from jaxllm.frontend.grammars import trial
from jaxllm.frontend.grammars.json_schema import normalize, to_lark
from jaxllm.launch.exchange import Exchange
from jaxllm.progress import log
from tests.server.harness import refused, request
from tests.server.http.support import CHAT, HELLO, JSON, connect, served

PROMPT = list(range(10, 140))
CACHED = 128


def by_grpc(server, key, salt=None):
    asked = request(PROMPT, max_tokens=1)
    if salt is not None:
        asked.cache_salt = salt
    metadata = [("authorization", f"Bearer {key}")]
    return server.stub.Generate(asked, metadata=metadata).usage.cached_tokens


def by_grpc_stream(server, key, salt=None):
    asked = request(PROMPT, max_tokens=1)
    if salt is not None:
        asked.cache_salt = salt
    *_, last = server.stub.GenerateStream(asked, metadata=[("authorization", f"bearer  {key}")])
    return last.usage.cached_tokens


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def by_completion(server, key, salt=None):
    answer = server.openai.completions.create(
        extra_headers=bearer(key),
        model="m",
        prompt=PROMPT,
        max_tokens=1,
        extra_body={"cache_salt": salt},
    )
    return answer.usage.prompt_tokens_details.cached_tokens


def by_chat_stream(server, key, salt=None):
    *_, last = server.openai.chat.completions.create(
        extra_headers=bearer(key),
        model="m",
        messages=[{"role": "user", "content": "a" * 120}],
        max_tokens=1,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt},
    )
    return last.usage.prompt_tokens_details.cached_tokens


WAYS = [by_grpc, by_grpc_stream, by_completion, by_chat_stream]


@pytest.fixture(scope="module")
def keyed(reciter_model):
    options = {"enable_prompt_tokens_details": True, "enable_log_requests": True}
    with served(reciter_model, api_key=["key-one", "key-two"], **options) as server:
        yield server


@pytest.fixture(autouse=True)
def empty_cache(keyed):
    assert keyed.client.reset_prefix_cache()


@pytest.mark.parametrize("cached", WAYS)
def test_a_key_hits_its_own_prompts_and_no_others(keyed, cached):
    keys = ["key-one", "key-two", "key-one", "key-two"]
    assert [cached(keyed, key) for key in keys] == [0, 0, CACHED, CACHED]


@pytest.mark.parametrize("cached", WAYS)
def test_only_the_same_salt_with_the_same_key_hits(keyed, cached):
    # The last would name the other key's scope, if a salt could.
    salts = [None, "a", "b", "API key 1"]
    senders = [(key, salt) for key in ("key-two", "key-one") for salt in salts]
    assert [cached(keyed, *each) for each in senders] == [0] * len(senders)
    assert [cached(keyed, *each) for each in senders] == [CACHED] * len(senders)


@pytest.mark.parametrize("has_tools", [False, True])
def test_a_schema_is_worked_on_once_for_each_key_and_salt(keyed, monkeypatch, has_tools):
    calls = []

    def counted(real):
        return lambda *args, **how: calls.append(real) or real(*args, **how)

    for owner, name in [
        (trial, "fault"),
        (to_lark, "expression"),
        (normalize.Normalizer, "normalize"),
    ]:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    schema = {"type": "object", "properties": {f"private {has_tools}": {"type": "integer"}}}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    if has_tools:
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        fields = {"tools": [tool], "tool_choice": "required"}

    def work(key, salt=None):
        calls.clear()
        body = json.dumps({"messages": HELLO, "stream": True, "cache_salt": salt} | fields)
        with closing(connect(keyed)) as connection:
            connection.request("POST", CHAT, body, JSON | bearer(key))
            assert connection.getresponse().status == 200
        return set(calls)

    monkeypatch.setattr(Exchange, "submit_more", lambda *_: None)  # this model follows no grammar
    assert len(work("key-one")) == 3 and not work("key-one")
    assert len(work("key-two")) == len(work("key-one", "salt")) == 3


def test_a_key_shares_its_prompts_between_the_protocols(keyed):
    assert [by_grpc(keyed, "key-one"), by_completion(keyed, "key-one")] == [0, CACHED]


def test_without_keys_any_placeholder_key_hits(reciter_model):
    with served(reciter_model) as server:
        assert [by_grpc(server, key) for key in ("EMPTY", "none")] == [0, CACHED]
        assert by_grpc(server, "EMPTY", "a") == 0


@pytest.mark.parametrize("salt", ["", "secret" * 200])
def test_a_bad_salt_is_refused_and_not_repeated(keyed, salt):
    details = refused(grpc.StatusCode.INVALID_ARGUMENT, by_grpc, keyed, "key-one", salt)
    with pytest.raises(openai.BadRequestError) as refusal:
        by_completion(keyed, "key-one", salt)
    for message in (details, refusal.value.message):
        assert "cache_salt" in message and "secret" not in message


def test_no_key_or_salt_is_logged_or_reaches_the_engine(keyed, caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, log.name)
    for cached in WAYS:
        cached(keyed, "key-one", "secret")
    assert "Request" in caplog.text
    for text in (caplog.text, repr(keyed.model.requests)):
        assert "secret" not in text and "key-one" not in text
