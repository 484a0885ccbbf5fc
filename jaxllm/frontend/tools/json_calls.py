"""Parses tool calls whose arguments are JSON, which is passed on as the model wrote it."""

import json
import re

from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.reader import SPACE, Malformed, Reader, Reading, Sink, expect

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
_OPENERS = ("{", "[")
_CLOSERS = ("}", "]")
_SCALAR = re.compile(r"[\w.+-]*")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS_BESIDE_A_CALL = ("type", "id")
# Models write these into strings as they are, which JSON does not allow.
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


def objects(calls: Calls, keys: tuple[str, ...] = _ARGUMENT_KEYS) -> Reading[None]:
    """Parse `{"name": ..., "arguments": {...}}`: one or several, in an array or not."""
    reader = calls.reader
    in_array = yield from reader.take_after_space("[")
    yield from _object(calls, keys)
    while True:
        yield from reader.take_after_space(",", ";")
        yield from reader.stream(SPACE)
        if (yield from reader.peek()) != "{":
            break
        yield from _object(calls, keys)
    if (in_array and (yield from reader.take("]"))) or not (yield from reader.peek()):
        reader.release()


def objects_with_arguments(calls: Calls) -> Reading[None]:
    """Parse as `objects`, for models that may repeat the tool's "parameters" in a call."""
    yield from objects(calls, ("arguments",))


def mistral(calls: Calls) -> Reading[None]:
    """Parse an array of objects, or from tokenizer v11 on, `name[CALL_ID]id[ARGS]{...}`."""
    reader = calls.reader
    yield from reader.stream(SPACE)
    if (yield from reader.peek()) in _OPENERS:
        yield from objects_with_arguments(calls)
        return
    name = yield from reader.word(NAME_CHARACTERS)
    if (yield from reader.take_after_space("[CALL_ID]")):
        yield from reader.stream(NAME_CHARACTERS)
    yield from reader.take("[ARGS]")
    yield from reader.stream(SPACE)
    expect((yield from reader.peek()) == "{")
    calls.begin(name)
    yield from copy_object(calls, calls.arguments)
    calls.end()


def _object(calls: Calls, keys: tuple[str, ...]) -> Reading[None]:
    """Parse one call. Arguments under one of `keys` are streamed; others are a fallback."""
    reader = calls.reader
    name: str | None = None
    held: dict[str, str] = {}  # arguments, by their key
    has_unknown_key = False
    expect((yield from reader.take_after_space("{")))
    # Qwen2.5's first chat template showed a call in doubled braces, which models copy.
    depth = 2 if calls.only_names is None and (yield from reader.take("{")) else 1
    while depth:
        if (yield from reader.take_after_space("}")):
            depth -= 1
        else:
            key = yield from _string(reader)
            expect((yield from reader.take_after_space(":")))
            yield from reader.stream(SPACE)
            is_object = (yield from reader.peek()) == "{"
            if calls.in_call or key in _KEYS_BESIDE_A_CALL:
                yield from _skip_value(calls)
            elif key == "function" and is_object and name is None:  # as OpenAI's API nests it
                yield from reader.take("{")
                depth += 1
                continue
            elif key == "name":
                expect(name is None)
                name = yield from _string(reader)
                calls.check_name(name)
            elif key in keys and is_object and name is not None:
                calls.begin(name)
                yield from copy_object(calls, calls.arguments)
                calls.in_arguments = False
            elif key in _ARGUMENT_KEYS:
                held[key] = yield from _held_arguments(calls)
            else:
                has_unknown_key = True
                yield from _skip_value(calls)
        if depth and not (yield from reader.take_after_space(",")):
            expect((yield from reader.peek()) == "}")
    if not calls.in_call:
        # An unknown key may hold the arguments, and a call without them would be a wrong one.
        expect(held or (calls.only_names is None and not has_unknown_key))
        calls.begin(name or "")
        calls.arguments(held.get("arguments") or held.get("parameters") or "{}")
    calls.end()


def _skip_value(calls: Calls) -> Reading[None]:
    reader = calls.reader
    if (yield from reader.peek()) in _OPENERS:
        yield from copy_object(calls, None)
    elif (yield from reader.take('"')):
        yield from copy_rest_of_string(reader, None)
    else:
        expect((yield from reader.word(_SCALAR)))


def _held_arguments(calls: Calls) -> Reading[str]:
    """Read arguments that cannot be streamed: before the name, empty, or quoted."""
    reader = calls.reader
    if (yield from reader.take("null", "[]")):
        return "{}"
    if (yield from reader.peek()) == '"':
        return (yield from _string(reader))
    expect((yield from reader.peek()) == "{")
    start = reader.mark()
    yield from copy_object(calls, None)
    return _STRING.sub(lambda found: found[0].translate(_CONTROL_ESCAPES), reader.since(start))


def _string(reader: Reader) -> Reading[str]:
    start = reader.mark()
    expect((yield from reader.take('"')))
    yield from copy_rest_of_string(reader, None)
    try:
        return json.loads(reader.since(start), strict=False).encode().decode()
    except ValueError:  # a bad escape, or half of a surrogate pair
        raise Malformed from None


def copy_object(calls: Calls, sink: Sink | None) -> Reading[None]:
    """Copy JSON up to its closing bracket. A marker outside its strings makes it malformed."""
    reader = calls.reader
    depth = 0
    while True:
        expect(not (yield from reader.sees(calls.markers)))
        character = yield from reader.next(sink)
        expect(character)
        if character == '"':
            yield from copy_rest_of_string(reader, sink)
        depth += (character in _OPENERS) - (character in _CLOSERS)
        if depth == 0:
            return
        yield from reader.stream(_BETWEEN_STRINGS, sink)


def copy_rest_of_string(reader: Reader, sink: Sink | None) -> Reading[None]:
    escaping = sink and (lambda text: sink(text.translate(_CONTROL_ESCAPES)))
    while True:
        yield from reader.stream(_IN_STRING, escaping)
        character = yield from reader.next(sink)
        if character == '"':
            return
        expect(character and (yield from reader.next(sink)))
