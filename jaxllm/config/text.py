"""Reads text files in UTF-8, UTF-16 or UTF-32, with any line ending."""

import codecs
import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from jaxllm.types.errors import ConfigError


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """Return the text, with no byte order mark and with every line ending as a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = _unix_lines(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise ConfigError(
            f"{name} is not {error.encoding.upper()} text (line {line}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ConfigError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return _unix_lines(text.lstrip("\ufeff"))  # some editors add a second mark


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Yield each line, without its ending, as soon as it arrives."""
    first, rest = stream.readline(), ""
    try:
        for text in codecs.iterdecode(chain([first], stream), json.detect_encoding(first)):
            *lines, rest = _unix_lines(rest + text).split("\n")
            yield from lines
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{name} is not {error.encoding.upper()} text. Send it as UTF-8."
        ) from None
    yield rest


def _unix_lines(text: str) -> str:
    # CR CR LF is what Windows makes of a CRLF that is written in text mode.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
