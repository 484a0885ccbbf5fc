"""Translates a schema's `pattern` from ECMA-262 to Rust's regex syntax, for llguidance.

Python's and Rust's constructs that ECMA-262 lacks, such as `(?i)` and `\\Z`, keep their meaning:
pydantic passes them on as they were written.
"""

import json
import re
import reprlib
from collections.abc import Collection, Iterable
from itertools import groupby

from jaxllm.frontend.grammars import trial
from jaxllm.types.errors import RequestError

ANY_CHARACTER = r"[\s\S]"
MAX_NESTING = 250  # of groups, as in Rust's regex

_ESCAPE = r"""\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
    |\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[ux]\{[0-9a-fA-F]{1,6}\}
    |[pP]\{[\w= ^-]*+\}|[pP][A-Z]|c[a-zA-Z]|0[0-7]{0,2}|.)"""
_POSIX_CLASS = r"\[:\^?[a-z]++:\]"
_PIECE = re.compile(
    rf"""(?P<look_around>\(\?<?[=!])
    |(?P<back_reference>\\[1-9][0-9]*+|\\k<\w++>|\(\?P=\w++\))
    |(?P<boundary>\\[bB])
    |(?P<flags>\(\?[a-zA-Z-]++\))
    |(?P<group>\((?:\?P?<[\w$]++>)?)
    |(?P<count>\{{\ *+(?:[0-9]++\ *+(?:,\ *+[0-9]*+\ *+)?|,[0-9]++)\}})
    |(?P<set>\[\^?+(?:\](?=[^][]*+\]))?(?:{_POSIX_CLASS}|\\.|[^]\\])*+\]?)
    |(?P<escape>{_ESCAPE})
    |.""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"{_POSIX_CLASS}|{_ESCAPE}|.", re.VERBOSE | re.DOTALL)
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_SURROGATES = range(0xD800, 0xE000)


def translated(pattern: str) -> tuple[str, bool]:
    """Return the Rust regex, and whether it is exact.

    If not, it matches more: look-around, `\b` and back-references are left out.
    """
    groups: list[list[str]] = [[]]  # the pieces of each one that is open
    is_exact = True
    dot = "." if re.search(r"\(\?[a-z]*s", pattern) else "[^\\n\\r\u2028\u2029]"
    for found in _PIECE.finditer(pattern):
        piece, kind = found[0], found.lastgroup
        is_exact &= kind not in ("look_around", "back_reference", "boundary")
        if kind in ("group", "look_around"):
            groups.append(["(" if kind == "group" else piece])
            if len(groups) > MAX_NESTING + 1:
                raise RequestError(f"a pattern may nest groups at most {MAX_NESTING} deep.")
        elif piece == ")" and len(groups) > 1:
            closed = groups.pop()
            groups[-1].append("".join(closed) + ")" if closed[0] == "(" else "(?:)")
        else:
            groups[-1].append(dot if piece == "." else _piece(kind, piece))
    return "".join(piece for group in groups for piece in group), is_exact


def any_of(regexes: Iterable[str]) -> str:
    return "|".join(f"(?:{each})" for each in regexes)


def may_overlap(regexes: Iterable[str]) -> bool:
    """Whether llguidance finds that a name can match two of them, which it cannot follow."""
    schema = {"type": "object", "patternProperties": {each: {} for each in regexes}}
    fault = trial.fault(f"start: %json {json.dumps(schema)}")
    if fault and "disjoint" not in fault:
        raise RequestError(f"{fault}.")
    return bool(fault)


def one_of(texts: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(_escaped, texts))})$"


def none_of(texts: Collection[str]) -> str:
    return f"^{_other_than(sorted(texts))}$"


def _other_than(texts: list[str]) -> str:
    rests = {
        _escaped(first): [text[1:] for text in group]
        for first, group in groupby(filter(None, texts), lambda text: text[0])
    }
    ways = [first + _other_than(rest) for first, rest in rests.items()]
    ways.append(f"{_all_but(''.join(rests))}{ANY_CHARACTER}*" if rests else f"{ANY_CHARACTER}+")
    return f"(?:{'|'.join(ways)}){'' if '' in texts else '?'}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$&~#-]", r"\\\g<0>", text)


def _piece(kind: str | None, piece: str) -> str:
    match kind:
        case "back_reference":
            return f"(?:{ANY_CHARACTER}*)"
        case "boundary":
            return "(?:)"
        case "count":
            return piece.replace(" ", "").replace("{,", "{0,")
        case "escape" if piece in _ANCHORS:
            return _ANCHORS[piece]
        case "escape":
            return _set(f"[{piece}]")
        case "set":
            return _set(piece)
    return _escaped(piece) if piece in "{}]" else piece


def _set(text: str) -> str:
    """Translate a character set. In Rust's, `[`, `&&`, `--` and `~~` are operators."""
    if not text.endswith("]"):
        raise RequestError(f"a pattern never closes the [ of {reprlib.repr(text)}.")
    negation = "^" if text.startswith("[^") else ""
    written = _MEMBER.findall(text[1 + len(negation) : -1])
    members, pieces, at = [_member(each) for each in written], [], 0
    while at < len(members):
        match members[at : at + 3]:
            case [int(first), _, int(last)] if written[at + 1] == "-":
                pieces.append(_range(first, last))
                at += 2
            case [int(only), *_]:
                pieces.append(_range(only, only))
            case [str(named), *_]:
                pieces.append(named)
        at += 1
    if inside := "".join(pieces):
        return _all_but(inside) if negation else f"[{inside}]"
    return ANY_CHARACTER if negation else r"[^\s\S]"


def _all_but(members: str) -> str:
    """Negate a set. NUL goes too, or llguidance would let `"` and `\\` into it."""
    return f"[^{members}\\x00]" if '"' in members or "\\\\" in members else f"[^{members}]"


def _member(text: str) -> int | str:
    """Return a set member's code point, or its text if it is a class such as `\\d`."""
    if len(text) == 1:
        return ord(text)
    letter, rest = text[1], text[2:]
    if letter in "dDwWsS" or (rest and letter in ":pP"):
        return text
    if rest and letter in "uUx":
        high, *low = (int(each, 16) for each in re.findall("[0-9a-fA-F]+", rest))
        return 0x10000 + ((high - 0xD800) << 10) + low[0] - 0xDC00 if low else high
    if letter == "0":
        return int(text[1:], 8)
    return ord(rest) % 32 if rest else ord(_CONTROLS.get(letter, letter))


def _range(first: int, last: int) -> str:
    """Return a range of code points without the surrogates, which no answer holds."""
    if first in _SURROGATES and last in _SURROGATES:
        return ""
    first = _SURROGATES.stop if first in _SURROGATES else first
    last = _SURROGATES.start - 1 if last in _SURROGATES else last
    return _character(first) if first == last else f"{_character(first)}-{_character(last)}"


def _character(code: int) -> str:
    return _escaped(chr(code)) if 0x20 < code < 0x7F else f"\\U{code:08x}"
