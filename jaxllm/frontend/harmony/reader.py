"""Finds the messages in a model's output as it arrives. It knows no protocol and no tools.

Real models garble headers, so nothing here fails: a header's fields may come in any order or
twice, and whatever is no field is kept as text.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import regex

from jaxllm.frontend.harmony.tokens import CHANNEL, CLOSERS, CONSTRAIN, MESSAGE, NAMES, START
from jaxllm.frontend.tools.reader import Reader, Reading, Sink

# A model that writes this much with no <|message|> has left the header out.
MAX_HEADER_CHARACTERS = 512

_NAME = r"[\w.:/-]{1,300}+"
_ROLE = rf"{START}\s*+(?P<author>assistant|user|system|developer|{_NAME}(?=\s+to=))?"
# A content type, as opposed to a text's first word.
_TYPE = rf"(?:\s+(?:json|code)(?=\s*+(?:[{{{CHANNEL}{CONSTRAIN}]|to=|$)))?"
_FIELD = rf"""
    {CHANNEL}\s*+(?P<channel>analysis|commentary|final|) {_TYPE}
    | (?:to=(?P<recipient>{_NAME}) | (?P<recipient>functions\.{_NAME})) {_TYPE}
    | {CONSTRAIN}\s*+[\w/-]*+
"""
_FIELDS = regex.compile(f"{_ROLE} | {_FIELD}", regex.VERBOSE)
_HEADER = regex.compile(rf"(?:{_ROLE})? (?:\s*+(?:{_FIELD}))* \s*+", regex.VERBOSE)
_NOISE = regex.compile(r"\W*+(?:json|code)?\W*+", regex.IGNORECASE)
_WITHOUT_MARKERS = str.maketrans(dict.fromkeys(NAMES))


@dataclass(frozen=True)
class Header:
    author: str = "assistant"
    channel: str | None = None  # analysis, commentary or final; empty for any other
    recipient: str | None = None


class Listener(Protocol):
    def begin(self, header: Header) -> Sink:
        """Start a message, and return what takes its text."""

    def end(self, marker: str) -> None:
        """End it at this marker, which is empty if the output was cut off."""


def read_messages(reader: Reader, listener: Listener) -> Reading[None]:
    """Read to the end of a text that has `tokens`' stand-ins, from the start of a header."""
    while (yield from reader.peek()):
        head = yield from _head(reader)
        if (yield from reader.take(MESSAGE)):
            header, text = _header(head), ""
            _keep_stray_words(head, listener)
        elif not (yield from reader.peek()) and _HEADER.fullmatch(head, partial=True):
            return  # cut off within a header, which says nothing yet
        else:
            length = _HEADER.match(head).end()
            header, text = _header(head[:length]), head[length:].translate(_WITHOUT_MARKERS)
        sink = listener.begin(header)
        if text:
            sink(text)
        while (marker := (yield from reader.until(tuple(NAMES), sink))) in (MESSAGE, CONSTRAIN):
            yield from reader.next()  # these mean nothing within a message
        yield from reader.take(*CLOSERS)
        reader.release()
        listener.end(marker)


def _head(reader: Reader) -> Reading[str]:
    """Read what should be a header, up to the marker that ends it."""
    yield from reader.take(START)
    for _ in range(MAX_HEADER_CHARACTERS):
        if (yield from reader.peek()) in ("", MESSAGE, START, *CLOSERS):
            break
        yield from reader.next()
    return reader.release()


def _header(head: str) -> Header:
    header = Header()
    for found in _FIELDS.finditer(head):
        if found["author"]:
            header = replace(header, author=found["author"])
        elif found["channel"] is not None:
            header = replace(header, channel=found["channel"] or header.channel or "")
        elif found["recipient"] not in (None, "assistant", "all"):
            header = replace(header, recipient=found["recipient"])
    return header


def _keep_stray_words(head: str, listener: Listener) -> None:
    """Report the words that a header holds beside its fields, as a message of reasoning."""
    stray = _FIELDS.sub(" ", head).strip()
    if not _NOISE.fullmatch(stray):
        listener.begin(Header(channel="analysis"))(stray)
        listener.end(START)
