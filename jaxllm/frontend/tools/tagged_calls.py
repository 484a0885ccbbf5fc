"""Parses tool calls whose arguments stand between tags, and writes those as JSON.

A string has no quotes there, so only the tool's schema tells the text "1" from the number.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jaxllm.frontend.tools.calls import Calls
from jaxllm.frontend.tools.definitions import NAME_CHARACTERS
from jaxllm.frontend.tools.reader import SPACE, Malformed, Reader, Reading, expect
from jaxllm.frontend.tools.value_types import Place, quoted, write_text

OPENER, CLOSER = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
GLM_MARKERS = (_KEY, _KEY_END, _VALUE, _VALUE_END)
FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
MINIMAX_OPENER, MINIMAX_CLOSER = "<minimax:tool_call>", "</minimax:tool_call>"
MINIMAX_INVOKE = "<invoke name="
DSML = "｜DSML｜"  # noqa: RUF001 (a token, which begins the name of each of DeepSeek's tags)
DSML_OPENER, DSML_CLOSER = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
DSML_INVOKE = f"<{DSML}invoke name="
_IS_STRING, _IS_JSON = 'string="true">', 'string="false">'
_QUOTES = ('"', "'")


@dataclass(frozen=True)
class _Tags:
    """How a format writes each argument, and what follows the last."""

    key: str
    key_end: str
    to_value: Callable[[Reader], Reading[str]]  # reads what lies between the key's end and a value
    value_ends: tuple[str, ...]
    next_tags: tuple[str, ...] = ()  # these end a value too, if the model leaves its end out
    nulls: tuple[str, ...] = ("null",)
    end: tuple[str, ...] = ()  # of all arguments, before the call's closer
    closer: str = CLOSER
    around_keys: str = ""  # characters that are no part of a key


def _to_glms_value(reader: Reader) -> Reading[str]:
    expect(tag := (yield from reader.take_after_space(_VALUE)))
    return tag


_GLM = _Tags(_KEY, _KEY_END, _to_glms_value, (_VALUE_END,))
# One line break on each side of a value belongs to the tags.
_QWEN = _Tags(
    key=_PARAMETER,
    key_end=">",
    to_value=lambda reader: reader.take("\n"),
    value_ends=(f"\n{_PARAMETER_END}", _PARAMETER_END),
    next_tags=(f"\n{_PARAMETER}", f"\n{_FUNCTION_END}\n{CLOSER}"),
    nulls=("null", "None"),  # some of Qwen's templates print values as Python does
    end=(_FUNCTION_END,),
)
_MINIMAX = _Tags(
    key="<parameter name=",
    key_end=">",
    to_value=lambda reader: reader.take(),
    value_ends=(_PARAMETER_END,),
    next_tags=("\n<parameter name=", f"\n</invoke>\n{MINIMAX_CLOSER}"),
    end=("</invoke>",),
    closer=MINIMAX_CLOSER,
    around_keys="".join(_QUOTES),
)


def _to_dsmls_value(reader: Reader) -> Reading[str]:
    expect(attribute := (yield from reader.take_after_space(_IS_STRING, _IS_JSON, ">")))
    return attribute


_DSML = _Tags(
    key=f'<{DSML}parameter name="',
    key_end='"',
    to_value=_to_dsmls_value,
    value_ends=(f"</{DSML}parameter>",),
    end=(f"</{DSML}invoke>",),
    closer=DSML_CLOSER,
)


def keys_and_values(calls: Calls) -> Reading[None]:
    """Parse `name<arg_key>key</arg_key><arg_value>value</arg_value>...`, as GLM writes it."""
    reader = calls.reader
    yield from reader.stream(SPACE)
    name = yield from reader.word(NAME_CHARACTERS)
    yield from reader.stream(SPACE)
    expect((yield from reader.sees((_KEY, CLOSER))))
    yield from _call(calls, name, _GLM)


def function_with_parameters(calls: Calls) -> Reading[None]:
    """Parse `<function=name><parameter=key>value</parameter>...</function>`, as Qwen writes it."""
    reader = calls.reader
    expect((yield from reader.take_after_space(FUNCTION)))
    name = yield from reader.word(NAME_CHARACTERS)
    expect((yield from reader.take(">")))
    yield from _call(calls, name, _QWEN)


def minimaxs_invocations(calls: Calls) -> Reading[None]:
    """Parse `<invoke name="f"><parameter name="key">value</parameter>...</invoke>`, repeated."""
    return _invocations(calls, MINIMAX_INVOKE, _MINIMAX)


def dsmls_invocations(calls: Calls) -> Reading[None]:
    """Parse DeepSeek's form of the same, in which a parameter says whether it is a string."""
    return _invocations(calls, DSML_INVOKE, _DSML)


def _invocations(calls: Calls, invoke: str, tags: _Tags) -> Reading[None]:
    reader = calls.reader
    expect((yield from reader.take_after_space(invoke)))
    while True:
        quote = yield from reader.take(*_QUOTES)
        name = yield from reader.word(NAME_CHARACTERS)
        expect((yield from reader.take(f"{quote}>")))
        yield from _call(calls, name, tags)
        if not (yield from reader.take_after_space(invoke)):
            return


def _as_marked(types: set[str], mark: str) -> set[str]:
    """Narrow a schema's types to those that the model marks a value with, if it has such."""
    if mark == _IS_STRING and (not types or "string" in types):
        return {"string"}
    return (types or {"object"}) | {"null"} if mark == _IS_JSON else types


def _call(calls: Calls, name: str, tags: _Tags) -> Reading[None]:
    calls.begin(name)
    calls.arguments("{")
    reader, arguments, separator = calls.reader, Place.of_arguments(calls, name), ""
    while (yield from reader.take_after_space(tags.key)):
        start = reader.mark()
        yield from reader.until((tags.key_end, *calls.markers), None)
        key = reader.since(start).strip().strip(tags.around_keys)
        expect((yield from reader.take(tags.key_end)))
        mark = yield from tags.to_value(reader)
        calls.arguments(f"{separator}{quoted(key)}: ")
        ends = tags.value_ends + tags.next_tags
        types = _as_marked(arguments.under(key).types(), mark)
        yield from write_text(calls, types, ends, tags.nulls)
        yield from reader.take(*tags.value_ends)
        reader.release()
        separator = ", "
    # A stop string may have taken the closer, but at the limit of tokens more might have come.
    has_stopped = not (yield from reader.peek()) and not reader.hit_limit
    has_ended = has_stopped or (yield from reader.take(*tags.end))
    if not has_ended and not (yield from reader.sees((tags.closer,))):
        reader.take_cut_off((tags.key, *tags.end, tags.closer))
        raise Malformed
    calls.arguments("}")
    calls.end()
