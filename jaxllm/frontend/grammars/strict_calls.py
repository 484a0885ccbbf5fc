"""Builds a Lark grammar of free text, in which each tool call has arguments that fit its tool."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxllm.frontend.grammars import gbnf, json_schema
from jaxllm.types.structured import StructuredOutputsParams, ToolCallParams

_ANY = "/(?s).*/"
_TERMINALS = r"""TEXT: /(?s).+/
SPACE: /[ \t\r\n]{1,16}/
SERIAL: /[0-9A-Za-z]{1,16}/
INDEX: /[0-9]{1,9}/"""


class Tags(NamedTuple):
    """How a format that has no JSON object writes an argument: a start, its value, and an end."""

    before_text: str
    before_json: str
    end: str


class CallShape(NamedTuple):
    """How a format writes calls, as templates.

    In those, `~` is optional white space. NAME, KEY, SERIAL, INDEX and ARGUMENTS are placeholders.
    """

    trigger: str  # after this, a call must follow
    call: str
    end: str = ""  # after the last call
    separator: str | None = None  # between calls, if a trigger may start several
    start: str = ""  # before the first
    tags: Tags | None = None  # or else ARGUMENTS is a JSON object


class Argument(NamedTuple):
    key: str
    is_required: bool
    texts: tuple[str, ...] | None  # the strings that it may be, or None for any
    json: dict[str, Any] | None  # the normalized schema of its other values


class StrictTool(NamedTuple):
    schema: dict[str, Any]  # normalized
    arguments: tuple[Argument, ...] | None  # for tags. With None, any may be written.


@dataclass
class StrictCallsParams(StructuredOutputsParams):
    shapes: tuple[CallShape, ...] = ()
    tools: Mapping[str, StrictTool] = field(default_factory=dict)
    markers: tuple[str, ...] = ()  # the special tokens that the text may hold
    # The reasoning's opener and closer. Between them all is free, if they are special tokens.
    thought: tuple[str, str] | None = None
    starts_in_thought: bool = False

    def __post_init__(self) -> None:
        """Skip validation: the tools were checked, and have limits of their own."""

    @property
    def subject(self) -> str:
        return "The parameters in tools"


def grammar_of(params: StrictCallsParams, special_id: Callable[[str], int | None]) -> str:
    return _Builder(params, special_id).grammar()


class _Builder:
    def __init__(self, params: StrictCallsParams, special_id: Callable[[str], int | None]) -> None:
        self._params = params
        ids = {marker: special_id(marker) for marker in params.markers}
        self._tokens = {marker: f"<[{each}]>" for marker, each in ids.items() if each is not None}
        words = [*map(re.escape, self._tokens), "~", "NAME", "KEY", "ARGUMENTS", "SERIAL", "INDEX"]
        self._word = re.compile(f"({'|'.join(words)})")
        self._rules: dict[tuple[str, str], str] = {}  # names, by their options and definitions

    def grammar(self) -> str:
        after = defaultdict[tuple[str, str], list[str]](list)  # by a trigger, and its tool's name
        for shape in self._params.shapes:
            calls = {name: self._call(shape, name) for name in self._params.tools}
            if "NAME" in shape.trigger:
                for name, call in calls.items():
                    after[shape.trigger, name] += [call]
                continue
            call = self._rule(" | ".join(calls.values()))
            more = "" if shape.separator is None else f"({self._fill(shape.separator)} {call})*"
            after[shape.trigger, ""].append(
                f"{self._fill(shape.start)} {call} {more} {self._fill(shape.end)}"
            )
        ways = ["TEXT"]
        for (trigger, name), rests in after.items():
            # A lazy rule ends the free text where it first matches.
            written = self._rule(f"{_ANY} {self._fill(trigger, as_text=True, NAME=name)}", "[lazy]")
            starts = [written, *([self._tokens[trigger]] if trigger in self._tokens else [])]
            ways.append(f"({' | '.join(starts)}) ({' | '.join(rests)})")
        ways += [token for marker, token in self._tokens.items() if (marker, "") not in after]
        start = self._with_thoughts(ways)
        rules = (f"{name}{option}: {body}" for (option, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, _TERMINALS])

    def _with_thoughts(self, ways: list[str]) -> str:
        """Return any run of `ways`. A thought may come before it, and may mention a trigger."""
        opener, closer = map(self._tokens.get, self._params.thought or ("", ""))
        if opener is None or closer is None:
            return f"({' | '.join(ways)})*"
        answer = self._rule(f"({' | '.join(each for each in ways if each != opener)})*")
        inside = ["TEXT", *(token for token in self._tokens.values() if token != closer)]
        rest = f"({' | '.join(inside)})* ({closer} {answer})?"
        return rest if self._params.starts_in_thought else f"{answer} ({opener} {rest})?"

    def _call(self, shape: CallShape, name: str) -> str:
        tool = self._params.tools[name]
        arguments = self._tagged(tool, shape.tags) if shape.tags else self._json(tool.schema)
        return self._fill(shape.call, NAME=name, arguments=arguments)

    def _tagged(self, tool: StrictTool, tags: Tags) -> str:
        text = self._up_to(tags.end)
        if tool.arguments is None:
            key = self._rule(r'/[^<>"\n]+/')
            starts = (
                self._fill(start.replace("KEY", "ARGUMENTS"), arguments=key) for start in tags[:2]
            )
            return f"(({' | '.join(starts)}) {text})*"
        each = []
        for key, is_required, texts, schema in tool.arguments:
            start, end = self._fill(tags.before_text, KEY=key), self._fill(tags.end)
            ways = [f"{start} {text}"] if texts is None else []
            ways += [f"{start} {gbnf.literal(one)} {end}" for one in texts or ()]
            if schema is not None:
                ways.append(f"{self._fill(tags.before_json, KEY=key)} {self._json(schema)} {end}")
            each.append(f"({' | '.join(ways)}){'' if is_required else '?'}")
        return " ".join(each)

    def _up_to(self, end: str) -> str:
        """Return any text and then `end`. No text can hold a special token, so that ends it."""
        text, *rest = self._word.split(end, maxsplit=1)
        if not rest:
            return self._rule(f"{_ANY} {gbnf.literal(end)}", "[lazy]")
        before = self._rule(f"{_ANY} {gbnf.literal(text)}", terminal=True) if text else "TEXT?"
        return f"{before} {self._fill(''.join(rest))}"

    def _json(self, schema: dict[str, Any]) -> str:
        rules = json_schema.expression(schema, ToolCallParams(json=schema))
        return self._rule(f"%lark {{\nstart: {rules}\n}}")

    def _fill(
        self, template: str, *, arguments: str = "", as_text: bool = False, **texts: str
    ) -> str:
        known = {"~": "SPACE?", "SERIAL": "SERIAL", "INDEX": "INDEX", "ARGUMENTS": arguments}
        known |= {} if as_text else self._tokens
        pieces = filter(None, self._word.split(template))
        return " ".join(
            known[each] if each in known else gbnf.literal(texts.get(each, each)) for each in pieces
        )

    def _rule(self, body: str, option: str = "", *, terminal: bool = False) -> str:
        name = f"{'PART' if terminal else 'part'}{len(self._rules)}"
        return self._rules.setdefault((option, body), name)
