"""Turns the messages of a Harmony answer into a chat's reasoning, content and tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxllm.frontend.harmony import grammar
from jaxllm.frontend.harmony.reader import Header, read_messages
from jaxllm.frontend.harmony.stops import StopStringsInAnswers
from jaxllm.frontend.harmony.tokens import FUNCTIONS
from jaxllm.frontend.markers import ParamsWithMarkers
from jaxllm.frontend.tools.calls import new_openai_id
from jaxllm.frontend.tools.definitions import CallRules, Tool, checked_rules
from jaxllm.frontend.tools.parser import AnswerParser
from jaxllm.frontend.tools.reader import Reader, Reading, Sink
from jaxllm.frontend.tools.writer import Writer
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import StructuredOutputsParams

# The model learned these, and calls them even if they were not offered.
_BUILT_IN_TOOLS = ("browser", "container", "python")


@dataclass(frozen=True)
class HarmonyAnswers:
    """The `AnswerFormat` of one prompt."""

    opening: str  # the header, or the part of one, of a message that the prompt leaves open
    tools: Any
    stand_ins: Mapping[int, str]

    def plan(
        self, params: SamplingParams, *, tool_choice: Any = None, parallel_tool_calls: Any = None
    ) -> tuple[SamplingParams, Callable[[], AnswerParser]]:
        rules = checked_rules(self.tools, tool_choice, parallel_tool_calls)
        stops = partial(
            StopStringsInAnswers, opening=self.opening, is_reasoning=partial(_is_reasoning, rules)
        )
        planned = ParamsWithMarkers.of(
            params,
            structured_outputs=self._constraint(rules, params.structured_outputs),
            stand_ins=self.stand_ins,
            new_stop_strings=stops,
        )
        return planned, partial(self._new_parser, rules)

    def _constraint(
        self, rules: CallRules, form: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        if isinstance(rules.choice, Tool) or rules.choice == "required":
            return grammar.forcing_a_call(self.opening, rules.allowed or {})
        tools = rules.by_name if rules.choice == "auto" else {}
        # A model that sees a tool will call it, whatever tool_choice says.
        hides_tools = rules.allowed is not None or (self.tools and rules.choice == "none")
        if form is None and not hides_tools and not any(tool.strict for tool in tools.values()):
            return None
        return grammar.answering(self.opening, form, tools)

    def _new_parser(self, rules: CallRules) -> AnswerParser:
        writer = Writer(new_openai_id, parallel=rules.parallel)
        parser = AnswerParser([partial(_read, rules)], writer, rules.reason_after_calls)
        parser.feed(self.opening)
        return parser


def _read(rules: CallRules, reader: Reader, writer: Writer) -> Reading[None]:
    yield from read_messages(reader, _Sorter(rules, reader, writer))


def _called_tool(rules: CallRules, header: Header) -> str | None:
    """Return the tool that a message calls, unless it is no call that a client could expect."""
    if header.recipient is None or header.author != "assistant" or rules.choice == "none":
        return None
    name = header.recipient.removeprefix(FUNCTIONS)
    if rules.allowed is not None:
        return name if name in rules.allowed else None
    is_built_in = header.recipient.partition(".")[0] in _BUILT_IN_TOOLS
    return name if name in rules.by_name or (name and not is_built_in) else None


def _is_reasoning(rules: CallRules, header: Header) -> bool:
    """Return whether a message is neither for the user nor a call, so that none is lost."""
    if _called_tool(rules, header) is not None:
        return False
    is_for_user = header.channel == "final" or (
        header.recipient is None and header.channel in (None, "commentary")
    )
    return header.author != "assistant" or not is_for_user


class _Sorter:
    """Sends each message's text to its part of the answer, with a line break between messages."""

    def __init__(self, rules: CallRules, reader: Reader, writer: Writer) -> None:
        self._rules, self._reader, self._writer = rules, reader, writer
        self._sink: Sink = writer.content
        self._is_empty = True  # the message so far
        self._begun: set[Sink] = set()

    def begin(self, header: Header) -> Sink:
        writer, self._is_empty = self._writer, True
        if (name := _called_tool(self._rules, header)) is not None:
            writer.call(name)
            self._sink = writer.arguments
            self._begun.discard(writer.arguments)
        else:
            self._sink = writer.reasoning if _is_reasoning(self._rules, header) else writer.content
        return self._add

    def end(self, marker: str) -> None:
        if self._sink == self._writer.arguments:
            self._reader.ended_in_arguments = not marker
            if marker and self._is_empty:
                self._writer.arguments("{}")

    def _add(self, text: str) -> None:
        if self._is_empty:
            text = "\n" + text if self._sink in self._begun else text
            self._begun.add(self._sink)
            self._is_empty = False
        self._sink(text)
