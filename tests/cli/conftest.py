import io
import sys
from types import SimpleNamespace

import pytest

from jaxllm.cli import main
from jaxllm.launch import Client
from tests.server.harness import CONTEXT, SMALL


@pytest.fixture(scope="session")
def model(tiny):
    return tiny(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def engine(model):
    """Return the flags of a small engine."""
    return [f"--model={model}", *SMALL]


class Terminal(io.BytesIO):
    def isatty(self):
        return True


@pytest.fixture
def jaxllm(capsys, monkeypatch):
    """Runs a command in this process. Standard input is a terminal unless bytes are given."""

    def run(*args, stdin=None):
        data = Terminal() if stdin is None else io.BytesIO(stdin)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        errors = [line for line in err.splitlines() if line.startswith("jaxllm: error: ")]
        return SimpleNamespace(status=status, out=out, err=err, errors=errors)

    return run


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Client, "in_thread", lambda *_, **__: pytest.fail("the model was loaded"))
