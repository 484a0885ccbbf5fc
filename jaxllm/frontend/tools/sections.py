"""Parses DeepSeek's and Kimi's calls: a section of them, each a name and JSON between markers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxllm.frontend.grammars.strict_calls import CallShape
from jaxllm.frontend.tools.calls import CallFormat, Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.json_calls import copy_object
from jaxllm.frontend.tools.reader import SPACE, Reader, Reading, expect

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

_FENCE = "```"
_KIMIS_NAMESPACE = "functions."
_KIMIS_INDEX = re.compile(r":[0-9]+$")


@dataclass(frozen=True)
class _Markers:
    section: str
    call: str
    separator: str
    call_end: str
    section_end: str


_DEEPSEEK = _Markers(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
_KIMI = _Markers(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)

type _Header = Callable[[Reader, str], Reading[str]]  # reads up to the arguments; returns the name


def _name(reader: Reader, separator: str) -> Reading[str]:
    yield from reader.stream(SPACE)
    name = yield from reader.word(NAME_CHARACTERS)
    expect((yield from reader.take_after_space(separator)))
    return name


def _type_and_name(reader: Reader, separator: str) -> Reading[str]:
    """Read `function<separator>name`, and the code fence that opens the arguments."""
    yield from _name(reader, separator)
    name = yield from reader.word(NAME_CHARACTERS)
    yield from reader.take_after_space(f"{_FENCE}json", _FENCE)
    return name


def _name_in_id(reader: Reader, separator: str) -> Reading[str]:
    """Read `functions.name:0<separator>`."""
    call_id = yield from _name(reader, separator)
    return _KIMIS_INDEX.sub("", call_id).removeprefix(_KIMIS_NAMESPACE)


def _format(
    markers: _Markers, header: _Header, call: str, lead: str, before_name: str = ""
) -> CallFormat:
    """`call` is a `CallShape`'s template, with `|` for the separator."""
    call = f"{call.replace('|', markers.separator)}~{markers.call_end}"

    def syntax(calls: Calls) -> Reading[None]:
        reader = calls.reader
        yield from reader.take_after_space(markers.call)  # unless it was the opener
        while True:
            name = yield from header(reader, markers.separator)
            yield from reader.stream(SPACE)
            expect(start := (yield from reader.sees(("{", markers.call_end))))
            calls.begin(name)
            if start == "{":
                yield from copy_object(calls, calls.arguments)
            else:
                calls.arguments("{}")
            calls.end()
            for closer in (_FENCE, markers.call_end):
                if (yield from reader.take_after_space(closer)) or reader.take_cut_off([closer]):
                    calls.end()
            if not (yield from reader.take_after_space(markers.call)):
                return

    return CallFormat(
        syntax,
        (markers.section, markers.call),
        (markers.section_end,),
        (markers.separator, markers.call_end),
        has_bare_names=not before_name,
        before_name=before_name,
        name_leads=(lead,),
        shapes=(
            CallShape(markers.call, call),
            CallShape(markers.section, f"~{markers.call}{call}"),
        ),
    )


DEEPSEEK_V3 = _format(
    _DEEPSEEK, _type_and_name, "function|NAME~```json~ARGUMENTS~```", _DEEPSEEK.separator
)
DEEPSEEK_V31 = _format(_DEEPSEEK, _name, "NAME|~ARGUMENTS", _DEEPSEEK.call)
KIMI_K2 = _format(
    _KIMI, _name_in_id, "~functions.NAME:INDEX~|~ARGUMENTS", _KIMI.call, _KIMIS_NAMESPACE
)
