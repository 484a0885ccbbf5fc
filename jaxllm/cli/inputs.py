"""Reads prompts from standard input, and from files of text or JSON Lines."""

import difflib
import json
import re
import reprlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

import msgspec

from jaxllm.config.text import decode_lines, decode_text, read_text
from jaxllm.types.checks import int_if_whole
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.sampling import SamplingParams

_PROMPT_TYPES = {"prompt": str, "prompt_token_ids": list, "messages": list}
# Of `int | None`, int.
_SETTINGS = {each.name: (get_args(each.type) or [each.type])[0] for each in fields(SamplingParams)}
_KEYS = [*_PROMPT_TYPES, *_SETTINGS, "id"]
# What shows that the lines of a *.csv or *.tsv file are more than prompts.
_TABLE_SIGNS = re.compile(
    r"""
    \A\s*(prompt|text|question|input|instruction|query|message)s?[ ]*$  # one column's header
    | \A\s*(,|.*[,;](?!\s|\d{3}\b|$))  # a first row of cells: prose has a space there
    | ^"(.*"([,;]\S.*)?|[^"\n]*)$  # a quoted cell, or the first line of one
    | \t
    """,
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_OPENS_AN_OBJECT = re.compile(r"""^[ \t]*\{\s*["']""", re.MULTILINE)


@dataclass
class Entry:
    """One prompt, as it was given."""

    line: int | None = None  # in the input file
    id: Any = None  # the user's own label
    kind: str = "prompt"  # or "prompt_token_ids" or "messages"
    content: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the line could not be read


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input")


def stdin_lines() -> Iterator[str]:
    """Yield each line as soon as it arrives, for a program that waits for each answer."""
    return decode_lines(sys.stdin.buffer, "Standard input")


def read_entries(path: str) -> list[Entry]:
    """Read an entry from each line that is not blank. `-` is standard input."""
    suffix = Path(path).suffix.lower()
    if suffix in (".xlsx", ".parquet"):
        raise _table_error(path)
    text = read_stdin() if path == "-" else read_text(path)
    if suffix != ".txt":
        _refuse_other_json(text, path)
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (
        suffix != ".txt" and _OPENS_AN_OBJECT.search(text) is not None
    )
    if suffix in (".csv", ".tsv") and not is_json and _TABLE_SIGNS.search(text):
        raise _table_error(path)
    # Not splitlines: U+2028 is text. Files that `cat` has joined each bring a byte order mark.
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))
    entries = [
        _json_entry(number, line) if is_json else Entry(line=number, content=line)
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not entries:
        raise ConfigError(f"--input {path} holds no prompts. It needs one on each line.")
    return entries


def _table_error(path: str) -> ConfigError:
    return ConfigError(
        f"--input {path} is a table, but it must be text or JSON Lines. In pandas, "
        '`to_json(FILE, orient="records", lines=True)` converts it. If each line is a whole '
        "prompt, name it *.txt."
    )


def _refuse_other_json(text: str, path: str) -> None:
    if _is_json_array(text):
        form, selector = "is one JSON array", "'.[]'"
    elif re.match(r'\s*\{[ \t]*\n\s*"', text):  # as jq prints by default
        form, selector = "has JSON objects of several lines", "."
    else:
        return
    raise ConfigError(
        f"--input {path} {form}, but it must have one JSON object on each line. "
        f"`jq -c {selector}` converts it."
    )


def _is_json_array(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=list[msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError):
        return False
    return True


def _json_entry(number: int, line: str) -> Entry:
    entry = Entry(line=number)
    try:
        record = _json_object(line)
        entry.id = record.get("id")
        entry.kind = _prompt_key(record)
        entry.content = record[entry.kind]
        if entry.kind == "prompt_token_ids":
            entry.content = [*map(int_if_whole, entry.content)]
        entry.settings = {
            name: _setting(name, record[name]) for name in _SETTINGS if name in record
        }
    except RequestError as error:
        entry.error = str(error)
    return entry


def _json_object(line: str) -> dict[str, Any]:
    try:
        record = msgspec.convert(_DECODER.decode(line), dict[str, Any])
        msgspec.json.encode(record)  # a lone surrogate could not be written out again
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        cause = re.sub(r"line 1 (column \d+) .*", r"\1", str(error))
        raise RequestError(
            f'{cause}. Each line must be one JSON object, such as {{"prompt": "Hello"}}. '
            "A file named *.txt is read as plain text."
        ) from None
    # A table's empty cell is null or NaN or, if it came from a CSV file, empty text.
    return {
        key: value
        for key, value in record.items()
        if value is not None and (value != "" or key == "id")
    }


def _setting(name: str, value: Any) -> Any:
    """Convert a value from a table to its setting's type, or leave it to be refused later."""
    kind = _SETTINGS[name]
    if isinstance(value, str) and kind in (int, float, bool):
        with suppress(msgspec.MsgspecError):
            return msgspec.convert(value, kind, strict=False)
    if name == "logit_bias" and isinstance(value, dict):  # Arrow gives each row every row's keys
        return {key: bias for key, bias in value.items() if bias is not None}
    if name.endswith("_token_ids") and isinstance(value, list):
        return [*map(int_if_whole, value)]
    return int_if_whole(value) if kind in (int, bool) else value


def _prompt_key(record: dict[str, Any]) -> str:
    if "custom_id" in record and "body" in record:
        raise RequestError(
            "This is a line of an OpenAI batch file. "
            "`jq -c '{id: .custom_id} + .body | del(.model)'` converts one."
        )
    for key in record:
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(_KEYS)}."
            raise RequestError(f"Unknown key {reprlib.repr(key)}. {cure}")
    keys = [key for key in _PROMPT_TYPES if key in record]
    if len(keys) != 1:
        raise RequestError(
            f"A line needs exactly one of {', '.join(_PROMPT_TYPES)} that is not empty."
        )
    key, expected = keys[0], _PROMPT_TYPES[keys[0]]
    if not isinstance(record[key], expected) or not record[key]:
        kind = "string" if expected is str else "list"
        raise RequestError(
            f"{key} must be a {kind} that is not empty; got {reprlib.repr(record[key])}."
        )
    return key
