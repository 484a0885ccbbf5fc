import logging

import pytest

from jaxllm.progress import log
from tests.server.agents import PARSERS, TEMPLATE, agent_server
from tests.server.http.support import Scorer, served


@pytest.fixture(scope="module")
def shared_server(reciter_model):
    with served(reciter_model, {"max_model_len": 4096}) as server:
        yield server


@pytest.fixture
def logged():
    """The log's records. None may have a traceback."""
    records, handler = [], logging.Handler()
    handler.emit = records.append
    log.addHandler(handler)
    yield records
    log.removeHandler(handler)
    assert not [record.exc_info for record in records if record.exc_info]


@pytest.fixture
def api(shared_server, logged):
    """A server with the default options, whose model says the alphabet."""
    fresh = Scorer()
    for name in ("script", "top_logprobs", "requests"):
        setattr(shared_server.model, name, getattr(fresh, name))
    return shared_server


@pytest.fixture(scope="module")
def shared_agent_server(reciter_model):
    engine = {"chat_template": TEMPLATE, "max_model_len": 4096}
    with agent_server(reciter_model, engine, **PARSERS) as server:
        yield server


@pytest.fixture
def agents(shared_agent_server, logged):
    """A server with two keys, tool calls and reasoning."""
    shared_agent_server.model.will_say("Hello")
    return shared_agent_server
