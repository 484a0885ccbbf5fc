import json
import shutil

import pytest

from tests.server.calls import GrpcCall, HttpCall
from tests.server.harness import CONTEXT, serving
from tests.server.reciter import write_model


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    """A tiny model that has sampling defaults of its own."""
    folder = tmp_path_factory.mktemp("served") / "model"
    shutil.copytree(tiny(max_position_embeddings=CONTEXT), folder)
    defaults = {"eos_token_id": 1, "temperature": 0.75, "top_k": 1, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), model) as server:
        yield server.ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def reciter_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(params=[GrpcCall, HttpCall], ids=["grpc", "http"])
def call(request):
    return request.param
