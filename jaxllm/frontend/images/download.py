"""Downloads a file from an allowed host, with bounds on its time, size and redirects."""

import reprlib
import ssl
import string
import threading
import time
from collections.abc import Collection
from functools import cache, partial
from http.client import HTTPException, HTTPResponse
from urllib import request
from urllib.parse import quote, urljoin, urlsplit

from jaxllm.config.image_options import ANY_DOMAIN
from jaxllm.frontend.images.limits import check_bytes
from jaxllm.hub.deadline import within
from jaxllm.types.errors import RequestError

MAX_SECONDS = 20.0
MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_loading_certificates = threading.Lock()


def download(url: str, domains: Collection[str], most: int) -> bytes:
    """Download up to `most` bytes from a host among `domains`, which are in lower case."""
    deadline = time.monotonic() + MAX_SECONDS
    try:
        return within(MAX_SECONDS, partial(_follow, url, domains, most, deadline))
    except RequestError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, TimeoutError):
            raise _failed(f"it took over {MAX_SECONDS:g} s") from None
        # What a host sent in place of HTTP is not for the client to see.
        cause = type(error).__name__ if isinstance(error, HTTPException) else str(reason)[:200]
        raise _failed(cause) from None


def _follow(url: str, domains: Collection[str], most: int, deadline: float) -> bytes:
    # Unlike urllib's default opener, this follows no redirect and knows no other scheme.
    opener = request.OpenerDirector()
    opener.addheaders = [("User-Agent", "jaxllm")]
    with _loading_certificates:
        secure = request.HTTPSHandler(context=_tls_context())
    for handler in (request.ProxyHandler(), request.HTTPHandler(), secure):
        opener.add_handler(handler)
    for _ in range(MAX_REDIRECTS + 1):
        with opener.open(_allowed(url, domains), timeout=_time_left(deadline)) as response:
            if response.status == 200:
                return _body(response, most, deadline)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise _failed(f"HTTP status {response.status}")
            # http.client reads a header's bytes as Latin-1.
            url = urljoin(url, _quoted(response.headers["Location"].encode("latin-1")))
    raise _failed(f"more than {MAX_REDIRECTS} redirects")


@cache
def _tls_context() -> ssl.SSLContext:
    """Return one context for all downloads, as reading certificates takes tens of milliseconds."""
    return ssl.create_default_context()


def _allowed(url: str, domains: Collection[str]) -> str:
    """Check a URL's scheme and host, and rebuild it from the very parts that were checked."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise _failed(f"{reprlib.repr(url)} is not an HTTP URL with a host and no user name")
    if parts.hostname not in domains and ANY_DOMAIN not in domains:
        raise RequestError(
            f"Downloads from {parts.hostname[:255]!r} are not allowed. Send the image itself, as "
            "in a data URL, or start with that host in --allowed-media-domains."
        )
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    port = "" if parts.port is None else f":{parts.port}"
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    return f"{parts.scheme}://{host}{port}{_quoted(target.encode())}"


def _quoted(text: bytes) -> str:
    return quote(text, safe=string.punctuation)


def _body(response: HTTPResponse, most: int, deadline: float) -> bytes:
    check_bytes(response.length or 0, most)
    body = bytearray()
    while chunk := response.read1(1 << 20):
        body += chunk
        check_bytes(len(body), most)
        _time_left(deadline)
    if response.length:
        raise _failed("the connection closed early")
    return bytes(body)


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _failed(cause: str) -> RequestError:
    return RequestError(f"The download failed: {cause}. Check the URL, or send the image itself.")
