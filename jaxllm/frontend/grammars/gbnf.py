"""GBNF, the EBNF of llama.cpp and xgrammar, as Lark.

llguidance has a converter, but it garbles `\\u` escapes, refuses a line that starts with `|`, and
takes quadratic time.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from jaxllm.types.errors import RequestError

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#.*)
    |(?P<rule>[A-Za-z0-9_-]+)\s*::=
    |(?P<name>[A-Za-z0-9_-]+)
    |"(?P<string>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<special><[^<>\s]+>)
    |(?P<mark>[()|*+?.]|\{[\d\s,]+\})""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)|.", re.DOTALL)
_NAMED = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}


class _Token(NamedTuple):
    kind: str
    text: str


def is_gbnf(text: str) -> bool:
    return re.match(r"(?:\s|#.*+)*+[\w-]++\s*+::=", text) is not None


def to_lark(text: str) -> str:
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    for token in _tokens(text):
        if token.kind != "rule":
            body.append(token)
        elif rules.setdefault(token.text, body := []) is not body:
            raise RequestError(f"The grammar defines {reprlib.repr(token.text)} twice.")
    uses = {name: {t.text for t in body if t.kind == "name"} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()).difference(rules):
        raise RequestError(f"The grammar needs a rule named {reprlib.repr(min(missing))}.")
    regular = _regular_rules(rules, uses)
    names = {name: f"{'R' if name in regular else 'r'}{index}" for index, name in enumerate(rules)}
    lines = (
        f"{names[name]}: {' '.join(_lark_tokens(body, names))}" for name, body in rules.items()
    )
    return "\n".join([f"start: {names['root']}", *lines])


def literal(text: str) -> str:
    """Quote a string for Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _tokens(text: str) -> Iterator[_Token]:
    at = 0
    while at < len(text):
        if not (found := _TOKEN.match(text, at)):
            line = text.count("\n", 0, at) + 1
            raise RequestError(f"The grammar is not GBNF at line {line}: {text[at : at + 20]!r}.")
        if (kind := str(found.lastgroup)) != "blank":
            yield _Token(kind, found[kind])
        at = found.end()


def _regular_rules(rules: dict[str, list[_Token]], uses: dict[str, set[str]]) -> set[str]:
    """Return the rules with no recursion or special token, which are much faster as terminals."""
    regular: set[str] = set()
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # it still yields all that lies outside the cycles
        order.prepare()
    while ready := order.get_ready():
        plain = [name for name in ready if all(token.kind != "special" for token in rules[name])]
        regular.update(plain)
        order.done(*plain)
    return regular


def _lark_tokens(body: list[_Token], names: dict[str, str]) -> Iterator[str]:
    opening, closing, bar = (_Token("mark", mark) for mark in "()|")
    for before, token in pairwise([opening, *body, closing]):
        if before in (opening, bar) and token in (bar, closing):
            yield '""'
        match token:
            case _ if token is closing:
                pass
            case ("name", name):
                yield names[name]
            case ("string", text):
                yield literal("".join(map(_unescaped, _CHARACTER.findall(text))))
            case ("set", text):
                yield _character_set(text)
            case ("mark", "."):
                yield "/(?s:.)/"
            case (_, text):
                yield "".join(text.split())


def _character_set(text: str) -> str:
    negation = "^" * text.startswith("^")
    members = [
        each if each in ("-", r"\d", r"\s", r"\w") else f"\\x{{{ord(_unescaped(each)):x}}}"
        for each in _CHARACTER.findall(text.removeprefix(negation))
    ]
    return f"/[{negation}{''.join(members)}]/"


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) == 2 and (character[1] in _NAMED or not character[1].isalnum()):
        return _NAMED.get(character[1], character[1])
    with suppress(ValueError, OverflowError):
        return chr(int(character[2:], 16)).encode().decode()
    raise RequestError(f"The grammar has an escape that names no character: {character!r}.")
