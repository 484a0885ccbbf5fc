"""Parses tool calls in Python syntax, `[f(a=1), g()]`, to JSON. Nothing is run."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable
from functools import partial

from jaxllm.frontend.tools import json_calls
from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.reader import SPACE, Malformed, Reader, Reading, expect

MAX_NESTING = 64

_KEYWORD = re.compile(r"[\w-]*")
_ATOM = re.compile(r"[\w.+-]*")
_CHARACTER_NAME = re.compile(r"[\w -]*")
_IN_STRING = re.compile(r"""[^"'\\]*""")
_QUOTES = ('"""', "'''", '"', "'")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS_AFTER = {"x": 2, "u": 4, "U": 8}
_HEX, _OCTAL = "0123456789abcdefABCDEF", "01234567"


def call_list(calls: Calls) -> Reading[None]:
    reader = calls.reader
    in_list = yield from reader.take_after_space("[")
    yield from _call(calls)
    while not in_list and (yield from reader.take_after_space(",")):
        yield from _call(calls)
    while in_list:
        more = yield from reader.take_after_space(",")
        if (yield from reader.take_after_space("]")):
            reader.release()
            return
        expect(more)
        yield from _call(calls)


def call_list_or_objects(calls: Calls) -> Reading[None]:
    """Parse Python calls or JSON ones, which Llama 4 writes whatever its prompt asks for."""
    yield from calls.reader.stream(SPACE)
    is_json = yield from calls.reader.sees(("{", "[{"))
    yield from (json_calls.objects if is_json else call_list)(calls)


def _call(calls: Calls) -> Reading[None]:
    reader = calls.reader
    yield from reader.stream(SPACE)
    name = yield from reader.word(NAME_CHARACTERS)
    calls.check_name(name)
    expect((yield from reader.take("(")))

    def argument(index: int) -> Reading[None]:
        keyword = yield from reader.word(_KEYWORD)
        expect(keyword and (yield from reader.take_after_space("=")))
        if index == 0:
            calls.begin(name)
        calls.arguments(f"{', ' if index else '{'}{_as_json(keyword)}: ")
        yield from _value(calls, 0)

    if (yield from _items(reader, ")", argument)):
        calls.arguments("}")
    else:
        calls.begin(name)
        calls.arguments("{}")
    calls.end()


def _items(
    reader: Reader, closer: str, item: Callable[[int], Reading[None]], *, is_tuple: bool = False
) -> Reading[int]:
    """Reads up to and including `closer`. Returns the number of items."""
    count, comma = 0, ","
    while not (yield from reader.take_after_space(closer)):
        expect(comma)
        yield from item(count)
        count += 1
        comma = yield from reader.take_after_space(",")
    expect(not is_tuple or count != 1 or comma)  # `(1)` is no list, but "[1" has gone out
    return count


def _value(calls: Calls, depth: int) -> Reading[None]:
    reader = calls.reader
    expect(depth < MAX_NESTING)
    if opener := (yield from reader.take_after_space("[", "(")):
        calls.arguments("[")
        element = partial(_element, calls, depth + 1)
        yield from _items(reader, "]" if opener == "[" else ")", element, is_tuple=opener == "(")
        calls.arguments("]")
    elif (yield from reader.take("{")):
        calls.arguments("{")
        yield from _items(reader, "}", partial(_entry, calls, depth + 1))
        calls.arguments("}")
    elif not (yield from _string(calls)):
        calls.arguments((yield from _atom(reader)))


def _element(calls: Calls, depth: int, index: int) -> Reading[None]:
    if index:
        calls.arguments(", ")
    yield from _value(calls, depth)


def _entry(calls: Calls, depth: int, index: int) -> Reading[None]:
    if index:
        calls.arguments(", ")
    if not (yield from _string(calls)):
        calls.arguments(_as_json((yield from _atom(calls.reader))))
    expect((yield from calls.reader.take_after_space(":")))
    calls.arguments(": ")
    yield from _value(calls, depth)


def _atom(reader: Reader) -> Reading[str]:
    """Read a number or a constant, Python's or JSON's, and return it as JSON."""
    word = yield from reader.word(_ATOM)
    if word in _CONSTANTS or word in _CONSTANTS.values():
        return _CONSTANTS.get(word, word)
    try:
        return str(int(word, 0))
    except ValueError:
        pass
    try:
        number = float(word)
    except ValueError:
        raise Malformed from None
    expect(math.isfinite(number))
    return repr(number)


def _string(calls: Calls) -> Reading[bool]:
    """Copy a string literal if one comes next, and return whether one did."""
    reader = calls.reader
    if raw := (yield from reader.sees(('r"', "r'"))):
        yield from reader.take("r")
    quote = yield from reader.take(*_QUOTES)
    if not quote:
        return False

    def write(text: str) -> None:
        calls.arguments(_as_json(text)[1:-1])

    calls.arguments('"')
    while True:
        yield from reader.stream(_IN_STRING, write)
        if (yield from reader.take(quote)):
            calls.arguments('"')
            return True
        character = yield from reader.next()
        expect(character)
        if character != "\\":
            write(character)
        elif raw:
            write(character + (yield from reader.next()))
        else:
            write((yield from _escaped(reader)))


def _escaped(reader: Reader) -> Reading[str]:
    """Read the rest of a backslash escape, and return what it stands for."""
    if digits := (yield from _digits(reader, _OCTAL, 3)):
        return chr(int(digits, 8))
    letter = yield from reader.next()
    if count := _HEX_DIGITS_AFTER.get(letter):
        digits = yield from _digits(reader, _HEX, count)
        expect(len(digits) == count and int(digits, 16) <= sys.maxunicode)
        return chr(int(digits, 16))
    if letter == "N" and (yield from reader.take("{")):
        name = yield from reader.word(_CHARACTER_NAME)
        expect((yield from reader.take("}")))
        try:
            return unicodedata.lookup(name)
        except KeyError:
            raise Malformed from None
    return _ESCAPES.get(letter, "\\" + letter)


def _digits(reader: Reader, alphabet: str, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from reader.take(*alphabet))):
        digits += digit
    return digits


def _as_json(text: str) -> str:
    """Encode a string as JSON. A lone surrogate stays an escape, since UTF-8 cannot carry it."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()
