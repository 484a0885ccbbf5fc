"""Models in object storage, served on loopback by what S3's and GCS's XML APIs have in common."""

import hashlib
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints.convert import convert
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.config.options import EngineOptions
from jaxllm.hub import bucket
from jaxllm.hub.fetch import fetch_weights, open_source
from tests.layouts import config_of
from tests.matching import assert_matches, random_prompt, scored
from tests.models.test_family_features import LIMITS, needs_devices, one_bucket  # noqa: F401
from tests.tiny_models import reference_model

URL, KEY = "s3://models/team/tiny", "tester"
WEIGHTS, MATRIX = "model.safetensors", "model.layers.0.mlp.down_proj.weight"


def tag(path):
    return f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        path = self.server.root / unquote(url.path).lstrip("/")
        if KEY not in self.headers.get("Authorization", ""):
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        if prefix := parse_qs(url.query).get("prefix"):
            return self.answer(200, self.listing(path, prefix[0]).encode())
        if not path.is_file():
            return self.answer(404)
        if self.headers.get("If-Match", tag(path)) != tag(path):
            return self.answer(412)
        data, headers = path.read_bytes(), {"ETag": tag(path)}
        headers["Last-Modified"] = self.date_time_string()
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        first, last = map(int, wanted.groups())
        self.server.sent += (last + 1 - first) * (path.name == WEIGHTS)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.answer(206, data[first : last + 1], headers)

    do_HEAD = do_GET

    def listing(self, root, prefix):
        entries = [
            f"<CommonPrefixes><Prefix>{prefix}{each.name}/</Prefix></CommonPrefixes>"
            if each.is_dir()
            else f"<Contents><Key>{prefix}{each.name}</Key><Size>{each.stat().st_size}</Size>"
            f"<LastModified>2025-01-01T00:00:00Z</LastModified><ETag>{tag(each)}</ETag></Contents>"
            for each in (root / prefix).glob("*")
        ]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(tiny, tmp_path, monkeypatch):
    """Each client gets credentials and an endpoint, so none looks for a cloud's own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent = tmp_path / "served", 0
        server.model = shutil.copytree(tiny(), server.root / "models/team/tiny")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        variables = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_REGION": "here"}
        variables |= {"AWS_SECRET_ACCESS_KEY": "secret", "GOOGLE_BASE_URL": endpoint}
        variables |= {"GOOGLE_BEARER_TOKEN": KEY, "NO_PROXY": "127.0.0.1"}
        variables |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], endpoint[7:])
        variables["AWS_METADATA_ENDPOINT"] = endpoint
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def here(tmp_path):
    return {"download_dir": str(tmp_path / "here")}


@needs_devices
def test_a_split_model_reads_its_weights_about_once_and_stores_none(storage, tiny, here, tmp_path):
    with LLM(URL, tensor_parallel_size=2, **here, **LIMITS) as llm:
        [output] = llm.generate("Hello", scored(4))
    assert_matches(output, reference_model(tiny()))
    assert 1 <= storage.sent / (storage.model / WEIGHTS).stat().st_size < 1.05
    assert not list((tmp_path / "here").rglob(WEIGHTS))


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_only_the_rows_that_are_asked_for_are_read(storage, here, scheme, monkeypatch):
    monkeypatch.setattr(bucket, "RANGE_BYTES", 1000)
    options = config_of(URL.replace("s3", scheme), **here).options
    tensor, before = Checkpoint(fetch_weights(options)).tensors[MATRIX], storage.sent
    expected = load_file(storage.model / WEIGHTS)[MATRIX][8:24]
    np.testing.assert_array_equal(tensor.read((slice(8, 24),)), expected)
    assert storage.sent - before == expected.nbytes


@pytest.mark.slow
def test_a_converted_checkpoint_is_downloaded_and_matches(storage, tiny, here):
    convert(EngineOptions(model=URL, **here), str(storage.root / "models/converted"))
    with LLM("s3://models/converted", **here, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(9), scored(4))
    assert_matches(output, reference_model(tiny()))


def test_weights_that_change_during_a_start_are_never_mixed(storage, here):
    options = config_of(URL, **here).options
    tensor = Checkpoint(fetch_weights(options)).tensors[MATRIX]
    (storage.model / WEIGHTS).write_bytes((storage.model / WEIGHTS).read_bytes()[:-4] + bytes(4))
    with pytest.raises(ConfigError, match=f"{URL}/{WEIGHTS} has changed"):
        tensor.read()
    with pytest.raises(ConfigError, match="changed since the start"):
        fetch_weights(options)


def test_a_truncated_object_is_named_by_its_url(storage, here):
    (storage.model / WEIGHTS).write_bytes((storage.model / WEIGHTS).read_bytes()[:-4])
    with pytest.raises(ConfigError, match=f"{URL}/{WEIGHTS} is truncated"):
        Checkpoint(fetch_weights(config_of(URL, **here).options))


def test_a_wrong_prefix_key_or_revision_is_explained(storage, here, monkeypatch):
    with pytest.raises(ConfigError, match="holds no files"):
        config_of(f"{URL}-2", **here)
    with pytest.raises(ConfigError, match="Leave out --revision"):
        config_of(URL, revision="main", **here)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    with pytest.raises(ConfigError, match=r"403.*AWS_ACCESS_KEY_ID"):
        config_of(URL, **here)


def test_a_client_cannot_name_a_bucket_as_an_adapter(storage):
    with pytest.raises(ConfigError, match="neither a folder nor"):
        open_source(URL, None, None, kind="adapter")
