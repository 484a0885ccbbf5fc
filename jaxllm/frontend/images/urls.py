"""Reads the image or video at a URL, if the operator allows that source."""

import binascii
import io
import os
import reprlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from jaxllm.config.image_options import ANY_DOMAIN
from jaxllm.config.options import EngineOptions
from jaxllm.frontend.images.download import download
from jaxllm.frontend.images.limits import MAX_BYTES, check_bytes
from jaxllm.types.errors import RequestError

MAX_URL_CHARACTERS = 1 << 16  # of any but a data URL

_CHUNK = 1 << 18  # decoding holds the GIL, so other threads get a turn after this many characters
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Urls:
    def __init__(self, options: EngineOptions, *, trusted: bool) -> None:
        domains = options.allowed_media_domains or ([ANY_DOMAIN] if trusted else [])
        self._domains = {domain.lower() for domain in domains}
        folder = options.allowed_local_media_path
        self._folder = None if folder is None else os.path.realpath(os.path.expanduser(folder))

    def read(self, url: str | os.PathLike[str], most: int = MAX_BYTES) -> bytes:
        """Return a file of at most `most` bytes."""
        if isinstance(url, os.PathLike):  # no client can send one of these
            return _read_file(url, most)
        start = url[:8].lower()
        if start.startswith("data:"):
            return _data(url, most)
        if len(url) <= MAX_URL_CHARACTERS:
            if start.startswith(("http://", "https://")):
                return download(url, self._domains, most)
            if start.startswith("file:"):
                return _read_file(self._allowed_path(url), most)
        raise RequestError(
            f"{reprlib.repr(url)} is not a URL that can be read. Use data:image/png;base64,..., "
            "https://... or file:///... In Python, a file can also be given as a pathlib.Path."
        )

    def _allowed_path(self, url: str) -> Path:
        if self._folder is None:
            raise RequestError(
                "Local files are not allowed. Send the image itself, as in a data URL, or start "
                "with its folder as --allowed-local-media-path."
            )
        name = url[len("file:") :].removeprefix("//localhost").removeprefix("//")
        try:
            path = Path(os.path.realpath(unquote(name)))
        except (OSError, ValueError):  # such as a NUL in the name
            path = None
        # One message for all, which does not tell what exists outside the folder.
        # Reading a pipe or a device might never end.
        if path is None or not path.is_relative_to(self._folder) or not os.path.isfile(path):
            raise RequestError(
                f"{url[:300]!r} does not lead to a file inside --allowed-local-media-path. Move "
                "the image there, and give its absolute path."
            )
        return path


def host_of(url: str) -> str | None:
    """Return the host and port that an image would be downloaded from, if any."""
    if len(url) <= MAX_URL_CHARACTERS and url[:8].lower().startswith(("http://", "https://")):
        with suppress(ValueError):  # reading it will say what is wrong
            return urlsplit(url).netloc.lower()
    return None


def _read_file(path: os.PathLike[str], most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {os.fspath(path)[:300]!r}: {error.strerror}.") from None
    check_bytes(len(data), most)
    return data


def _data(url: str, most: int) -> bytes:
    comma = url.find(",", 0, 1024)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise RequestError("A data URL must have the form data:image/png;base64,...")
    check_bytes(
        (len(url) - comma) // 2, most
    )  # at once, if no amount of line breaks can explain it
    decoded, rest = io.BytesIO(), b""
    try:
        if "%" in url:
            url = url[: comma + 1] + unquote_to_bytes(url[comma + 1 :]).decode("ascii")
        for start in range(comma + 1, len(url), _CHUNK):
            chunk = url[start : start + _CHUNK].encode("ascii")
            letters = rest + chunk.translate(_FROM_URL_SAFE, b"= \t\r\n")
            whole = len(letters) // 4 * 4
            decoded.write(binascii.a2b_base64(letters[:whole], strict_mode=True))
            rest = letters[whole:]
        decoded.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise RequestError(
            "The data URL is not valid base64. In Python, use base64.b64encode(data).decode()."
        ) from None
    check_bytes(decoded.tell(), most)
    return decoded.getvalue()
