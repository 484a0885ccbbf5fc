"""Builds the grammar of a whole Harmony answer, in which the reasoning stays free."""

from collections.abc import Mapping

from jaxllm.frontend.grammars import gbnf
from jaxllm.frontend.harmony.tokens import CHANNEL, FUNCTIONS, MESSAGE, START
from jaxllm.frontend.tools.definitions import Tool
from jaxllm.frontend.tools.schemas import arguments_schemas
from jaxllm.types.errors import RequestError
from jaxllm.types.structured import FramedParams, StructuredOutputsParams, ToolCallParams

_TURN = f"{START}assistant"
# A recipient may stand before the channel or after it, and models write both.
_RULES = """TEXT: /(?s).+/
next: <|end|> <|start|> "assistant"
thought: <|channel|> "analysis" <|message|> TEXT? next
preamble: <|channel|> "commentary" <|message|> TEXT? next
final: <|channel|> "final" (" "? <|constrain|> ("json" | "JSON"))? <|message|>
channel: <|channel|> ("commentary" | "analysis")
body: (" "? <|constrain|> "json" | " json")? <|message|>"""


def forcing_a_call(opening: str, tools: Mapping[str, Tool]) -> FramedParams:
    """Return the constraint: reasoning, and then one call with arguments that fit its schema."""
    calls, parts = _calls(tools)
    start = f"{_lead(opening)} thought* call\ncall: {calls}"
    return FramedParams(frame=f"start: {start}\n{_RULES}", parts=parts)


def answering(
    opening: str, form: StructuredOutputsParams | None, tools: Mapping[str, Tool]
) -> FramedParams:
    """Return the constraint: reasoning, and then a final answer in `form` or a call of `tools`."""
    if form is not None and form.start_after is not None:
        raise RequestError(
            "start_after is not for this model's chats, in which a structured output starts with "
            "the final answer. Leave it out."
        )
    parts, answer = ({}, "TEXT?") if form is None else ({"form": form}, "form")
    if opening == f"{_TURN}{CHANNEL}final{MESSAGE}":
        return FramedParams(frame=f"start: {answer}\n{_RULES}", parts=parts)
    # A preamble is content too, so none may come before an answer that has a form.
    before = "thought*" if form is not None else "(thought | preamble)*"
    ways, rules = [f"{before} final {answer}"], _RULES
    if free := [name for name, tool in tools.items() if not tool.strict]:
        ways.append(f"(thought | preamble)* {_addressed('TO')} TEXT?")
        rules += f"\nTO: {_recipients(free)}"
    if strict := {name: tool for name, tool in tools.items() if tool.strict}:
        calls, arguments = _calls(strict)
        ways.append(f"(thought | preamble)* ({calls})")
        parts |= arguments
    return FramedParams(frame=f"start: {_lead(opening)} ({' | '.join(ways)})\n{rules}", parts=parts)


def _calls(tools: Mapping[str, Tool]) -> tuple[str, dict[str, StructuredOutputsParams]]:
    """Return the choice among calls whose arguments fit their schemas, and its parts."""
    schemas = enumerate(arguments_schemas(tools.values()))
    parts: dict[str, StructuredOutputsParams] = {
        f"arguments{at}": ToolCallParams(json=each) for at, each in schemas
    }
    each = zip(tools, parts, strict=True)
    return " | ".join(f"{_addressed(_recipients([name]))} {part}" for name, part in each), parts


def _recipients(names: list[str]) -> str:
    return " | ".join(gbnf.literal(f" to={FUNCTIONS}{name}") for name in names)


def _addressed(recipient: str) -> str:
    return f"({recipient} channel | channel {recipient}) body"


def _lead(opening: str) -> str:
    """Return what leads from the prompt's end to the assistant's next header."""
    leads = {
        _TURN: "",
        "": '<|start|> "assistant"',
        f"{_TURN}{CHANNEL}analysis{MESSAGE}": "TEXT? next",
    }
    if opening not in leads:
        raise RequestError(
            "The prompt ends within a message, where this tool_choice or structured output cannot "
            "begin. Leave out continue_final_message, or end the chat template with "
            "<|start|>assistant."
        )
    return leads[opening]
