import logging

import pytest

from jaxllm.progress import log


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return lambda text: [message for message in caplog.messages if text in message]
