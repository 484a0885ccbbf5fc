"""What a URL may reach, against a folder and a web server that the tests set up."""

import base64
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.frontend.images import download, limits
from jaxllm.frontend.images.urls import Urls
from jaxllm.types.errors import RequestError
from tests.pictures import data_url, url_part, user

DATA = bytes(range(256)) * 3001


def reader(*, trusted=False, **options):
    return Urls(EngineOptions(**options), trusted=trusted).read


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, query = self.path.partition("?")
        location = {"/to": unquote(query), "/loop": "/loop"}.get(name)
        self.send_response(302 if location else 404 if name == "/missing" else 200)
        if location:
            self.send_header("Location", location)
        if name in ("/short", "/huge"):
            self.send_header("Content-Length", len(DATA) + 1 if name == "/short" else 1 << 40)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(DATA)
            while name in ("/endless", "/drip"):
                self.wfile.write(DATA if name == "/endless" else b"x")
                time.sleep(0.01 * (name == "/drip"))

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.other_name = f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_data_urls_decode_in_every_form():
    plain = base64.b64encode(DATA)
    for letters in (
        plain.decode(),
        plain.decode().rstrip("="),
        quote(plain),
        base64.encodebytes(DATA).decode(),
        base64.urlsafe_b64encode(DATA).decode(),
    ):
        assert reader()(f"DATA:image/jpeg;name=a;base64,{letters}") == DATA


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,b'abcd'", "not valid base64"),
        ("data:image/png;base64,abcdé", "not valid base64"),
        ("data:image/png;base64,abcde", "not valid base64"),
        ("photo.png", "not a URL"),
        ("", "not a URL"),
    ],
)
def test_a_malformed_url_is_refused(url, message):
    with pytest.raises(RequestError, match=message):
        reader(trusted=True)(url)


def test_a_long_data_url_is_refused(gemma, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", len(DATA) - 1)
    with pytest.raises(RequestError, match="over the limit"):
        gemma.render_chat(user(url_part(data_url(DATA))))


def test_files_are_read_only_inside_the_allowed_folder(tmp_path):
    folder, sibling = tmp_path / "media", tmp_path / "media-private"
    for each in (folder, sibling):
        each.mkdir()
        (each / "a b.png").write_bytes(DATA)
    (folder / "out.png").symlink_to(sibling / "a b.png")
    (folder / "in.png").symlink_to(folder / "a b.png")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    read = reader(allowed_local_media_path=tmp_path / "alias")
    for name in ("a b.png", "a%20b.png", "in.png", "../alias/in.png"):
        assert read(f"file://{folder}/{name}") == DATA
    outside = ["../media-private/a b.png", "%2e%2e/media-private/a b.png", "out.png", "../none"]
    for name in (*outside, "pipe", ".", "missing.png", "a%00", "a" * 5000):
        with pytest.raises(RequestError, match="does not lead to a file inside"):
            read(f"file://{folder}/{name}")
    for trusted in (False, True):
        with pytest.raises(RequestError, match=r"not allowed.*--allowed-local-media-path"):
            reader(trusted=trusted)(f"file://{folder}/in.png")


def test_a_server_downloads_only_from_allowed_hosts(gemma, web):
    for read in (
        lambda url: gemma.render_chat(user(url_part(url))),
        reader(allowed_media_domains=["localhost"]),
        reader(allowed_media_domains=["localhost"], trusted=True),
    ):
        with pytest.raises(RequestError, match=r"'127.0.0.1' are not .*--allowed-media-domains"):
            read(f"{web.url}/a")
    assert web.asked == []
    assert reader(trusted=True)(f"{web.url}/a") == DATA
    assert reader(allowed_media_domains=["*"])(f"{web.url}/a") == DATA
    assert reader(allowed_media_domains=["LocalHost"])(f"{web.other_name}/é a?b=%20#c") == DATA
    assert web.asked == ["/a", "/a", "/%C3%A9%20a?b=%20"]


def test_each_redirect_is_checked(web, tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    read = reader(allowed_media_domains=["127.0.0.1"], allowed_local_media_path=tmp_path)
    assert read(f"{web.url}/to?/a") == DATA
    for target, message in [
        (f"{web.other_name}/private", "'localhost' are not allowed"),
        (f"{web.url.replace('//', '//localhost@')}/private", "no user name"),
        (f"file://{tmp_path}/a.png", "not an HTTP URL"),
        ("/loop", "more than 5 redirects"),
    ]:
        with pytest.raises(RequestError, match=message):
            read(f"{web.url}/to?{quote(target)}")
    assert "/private" not in web.asked


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "HTTP status 404"),
        ("/short", "closed early"),
        ("/huge", "limit of 32 MiB"),
        ("/endless", "limit of 32 MiB"),
        ("/drip", "took over 0.3 s"),
        ("x/a", "download failed: Port"),
    ],
)
def test_a_download_is_bounded(web, monkeypatch, path, message):
    if path == "/drip":
        monkeypatch.setattr(download, "MAX_SECONDS", 0.3)
    with pytest.raises(RequestError, match=message):
        reader(trusted=True)(web.url + path)
