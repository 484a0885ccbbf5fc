"""Parses Gemma 4's tool calls, and writes their arguments as JSON.

They are like JSON already, but keys are bare, and a string lies between two marks with no escapes.
"""

import re

from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.json_calls import copy_rest_of_string
from jaxllm.frontend.tools.reader import SPACE, Reading, expect
from jaxllm.frontend.tools.value_types import Place, quoted, typed, write_text

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
CALL = "call:"

_MAX_NESTING = 100  # each level is a frame on Python's stack
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[^,}\]<]*")


def call_with_object(calls: Calls) -> Reading[None]:
    """Parse `call:name{key:value,...}`."""
    reader = calls.reader
    expect((yield from reader.take_after_space(CALL)))
    name = yield from reader.word(NAME_CHARACTERS)
    yield from reader.stream(SPACE)
    expect((yield from reader.sees(["{"])))
    calls.begin(name)
    yield from _value(calls, Place.of_arguments(calls, name), 0)
    calls.end()


def _value(calls: Calls, place: Place, depth: int) -> Reading[None]:
    reader = calls.reader
    expect(depth <= _MAX_NESTING)
    opener = yield from reader.take_after_space(QUOTE, "{", "[")
    if opener == QUOTE:
        types = place.types()
        yield from write_text(calls, set() if "string" in types else types, (QUOTE,))
        yield from reader.take(QUOTE)
        reader.release()
    elif opener:
        yield from _members(calls, place, opener, depth)
    else:
        yield from _bare_value(calls, place.types())


def _members(calls: Calls, place: Place, opener: str, depth: int) -> Reading[None]:
    """Parse the rest of an object or an array. A comma may follow its last member."""
    reader, closer, separator = calls.reader, "}" if opener == "{" else "]", ""
    calls.arguments(opener)
    forgotten = () if depth else (CLOSER,)  # the call's end shows where the last brace belongs
    while not ((yield from reader.take_after_space(closer)) or (yield from reader.sees(forgotten))):
        expect((yield from reader.peek()))
        if opener == "{":
            key = yield from _key(calls)
            calls.arguments(f"{separator}{quoted(key)}: ")
            yield from _value(calls, place.under(key), depth + 1)
        else:
            calls.arguments(separator)
            yield from _value(calls, place.items(), depth + 1)
        if not (yield from reader.take_after_space(",")):
            expect((yield from reader.sees((closer, *forgotten))))
        separator = ", "
    calls.arguments(closer)


def _key(calls: Calls) -> Reading[str]:
    reader = calls.reader
    if (yield from reader.take(QUOTE)):
        start = reader.mark()
        yield from reader.until(calls.markers, None)
        key = reader.since(start)
        expect((yield from reader.take(QUOTE)))
    else:
        key = (yield from reader.word(_BARE_KEY)).strip().strip('"')
    expect((yield from reader.take_after_space(":")))
    return key


def _bare_value(calls: Calls, types: set[str]) -> Reading[None]:
    """Write a number or a word as JSON, or as a string if the schema wants one there."""
    reader = calls.reader
    if (yield from reader.take('"')):  # the model has fallen back into JSON
        calls.arguments('"')
        yield from copy_rest_of_string(reader, calls.arguments)
        return
    text = (yield from reader.word(_BARE_VALUE)).strip()
    if not text:
        reader.take_cut_off([QUOTE])
    expect(text)
    is_cut_off = not (yield from reader.peek())
    calls.arguments(text if is_cut_off else typed(text, types | {"null"}))
