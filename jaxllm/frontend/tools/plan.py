"""Decides how a chat request's answers are constrained, and how they are parsed."""

import reprlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from jaxllm.frontend.markers import ParamsWithMarkers
from jaxllm.frontend.stop_strings import StopStrings
from jaxllm.frontend.tools import strict
from jaxllm.frontend.tools.definitions import Tool, checked_rules
from jaxllm.frontend.tools.formats import REASONING_PARSERS, REQUIRED_CALLS, TOOL_CALL_PARSERS
from jaxllm.frontend.tools.parser import AnswerParser, Stage
from jaxllm.frontend.tools.reader import SPACE, Reader, Reading
from jaxllm.frontend.tools.schemas import arguments_schemas, calls_schema
from jaxllm.frontend.tools.stops import StopStringsAfterReasoning
from jaxllm.frontend.tools.writer import Writer
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import CallNamesParams, ToolCallParams


def plan_answers(
    params: SamplingParams,
    prompt: str | None,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    continued: str | None = None,
    enable_auto_tool_choice: bool = True,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> tuple[SamplingParams, Callable[[], AnswerParser]]:
    """Return the params to start the request with, and a factory of parsers, one for each answer.

    `prompt` is the rendered chat, and `continued` the text of its final message if the answer goes
    on from that. The tool arguments are as OpenAI's API has them, unchecked.
    """
    call_format = _named("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS)
    reasoning = _named("--reasoning-parser", reasoning_parser, REASONING_PARSERS)
    rules = checked_rules(tools, tool_choice, parallel_tool_calls)
    choice, by_name, allowed, parallel = rules.choice, rules.by_name, rules.allowed, rules.parallel
    if choice != "none" and not params.detokenize:
        raise RequestError('Tool calls need text: set detokenize=True, or tool_choice "none".')

    stages: list[Stage] = []
    markers: tuple[str, ...] = ()
    constraint = params.structured_outputs
    if isinstance(choice, Tool):
        constraint = ToolCallParams(json=arguments_schemas([choice])[0])
        stages = [partial(_read_arguments_of, choice.name)]
    elif choice == "required":
        constraint = ToolCallParams(json=calls_schema(by_name.values(), parallel=parallel))
        stages = [partial(REQUIRED_CALLS.read, names=by_name)]
    elif choice == "auto":
        if call_format is None or not enable_auto_tool_choice:
            raise RequestError(
                'tool_choice "auto", which is the default with tools, needs a server started with '
                "--enable-auto-tool-choice and --tool-call-parser. Without them, set tool_choice "
                'to "required", "none" or a function.'
            )
        if constraint is not None:
            _warn_of_constrained_calls()
        stages = [partial(call_format.read, names=by_name, allowed=allowed)]
        markers = call_format.markers

    stops: Callable[..., StopStrings] = StopStrings
    thought: dict[str, Any] = {}
    if reasoning is not None:
        is_open = reasoning.left_open(prompt or "", continued=continued)
        if is_open is not False:
            if constraint is not None:
                constraint, is_open = reasoning.constrained(
                    constraint, prompt or "", is_open=bool(is_open)
                )
            read = partial(reasoning.read, is_open=bool(is_open))
            if call_format and choice != "none":  # a model may call a tool in its reasoning
                read = partial(read, call_format=call_format, names=by_name, allowed=allowed)
                markers = call_format.markers
            stages.insert(0, read)
            markers += (reasoning.opener, reasoning.closer)
            thought = {"thought": markers[-2:], "starts_in_thought": bool(is_open)}
            stops = partial(StopStringsAfterReasoning, reasoning=reasoning, is_open=bool(is_open))

    if call_format and choice == "auto" and constraint is None:
        constraint = strict.constraint_for(call_format, by_name, markers=markers, **thought)
    if call_format and choice == "auto" and allowed and constraint is None:
        constraint = CallNamesParams(
            names=tuple(allowed),
            openers=call_format.name_leads or call_format.openers,
            has_bare_names=call_format.has_bare_names,
            before_name=call_format.before_name,
            markers=markers,
        )

    def new_parser() -> AnswerParser:
        writer = Writer((call_format or REQUIRED_CALLS).new_id, parallel=parallel)
        return AnswerParser(stages, writer, rules.reason_after_calls)

    if not stages:
        return params, new_parser
    planned = ParamsWithMarkers.of(
        params, structured_outputs=constraint, markers=markers, new_stop_strings=stops
    )
    return planned, new_parser


def _named[T](flag: str, name: str | None, formats: Mapping[str, T]) -> T | None:
    if name and name not in formats:
        raise ConfigError(f"{flag} must be one of {', '.join(formats)}; got {reprlib.repr(name)}.")
    return formats[name] if name else None


def _read_arguments_of(name: str, reader: Reader, writer: Writer) -> Reading[None]:
    yield from reader.stream(SPACE)
    if (yield from reader.peek()):  # else the answer ended in its reasoning
        writer.call(name)
        yield from reader.until((), writer.arguments)


@cache
def _warn_of_constrained_calls() -> None:
    log.warning(
        'A request has tools, tool_choice "auto" and a response_format or structured_outputs. The '
        "whole answer must have that form, so the model can call no tool unless the form allows "
        "its calls. Send the form in a last request, once the tools have answered."
    )
