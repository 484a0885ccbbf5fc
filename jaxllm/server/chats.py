"""Applies the server's options to a chat's prompt and to its parsing, on any protocol."""

from collections.abc import Callable
from typing import Any

from jaxllm.frontend import Frontend, Overflow, Prompt
from jaxllm.frontend.chat.messages import checked_messages
from jaxllm.frontend.harmony import PARSER_NAMES
from jaxllm.frontend.tools import REASONING_PARSERS, AnswerParser, plan_answers
from jaxllm.frontend.tools.definitions import checked_tools
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.sampling import SamplingParams


def check_options(options: ServerOptions, frontend: Frontend) -> None:
    """Refuse at the start the options that would fail every chat with this model."""
    _check_parsers(options, frontend)
    try:
        frontend.check_template_kwargs(options.default_chat_template_kwargs)
    except RequestError as error:
        raise ConfigError(f"--default-chat-template-kwargs: {error} Leave that out.") from None


def _check_parsers(options: ServerOptions, frontend: Frontend) -> None:
    flags = ("--tool-call-parser", "--reasoning-parser")
    given = (options.tool_call_parser, options.reasoning_parser)
    for index, (flag, name) in enumerate(zip(flags, given, strict=True)):
        own = frontend.parser_names and frontend.parser_names[index]
        if own and name and name != own:
            raise ConfigError(
                f"{flag} {name} cannot read this model's chat format. Use {own}, or leave it out."
            )
        if not own and name == PARSER_NAMES[index]:
            raise ConfigError(
                f"{flag} {name} reads the Harmony format, which this model's tokenizer or chat "
                "template does not have. Name the model's own parser, or leave it out."
            )


def splits_reasoning(options: ServerOptions, prompt: Prompt) -> bool:
    return bool(options.reasoning_parser or prompt.answer_format)


def opens_turn(add_generation_prompt: bool | None, continue_final_message: bool) -> bool:
    return not continue_final_message if add_generation_prompt is None else add_generation_prompt


def final_turn(messages: list[Any]) -> tuple[str, str]:
    """Return the role and the text of the last message."""
    [last], _ = checked_messages(messages[-1:])
    return last["role"], "\n".join(part["text"] for part in last["content"] if "text" in part)


def render(
    frontend: Frontend,
    options: ServerOptions,
    messages: list[Any],
    *,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
    tools: Any,
    variables: dict[str, Any],
    mm_processor_kwargs: dict[str, Any] | None,
    overflow: Overflow = Overflow.KEEP_ALL,
) -> Prompt:
    checked_tools(tools)  # a template would fail on them less clearly
    return frontend.render_chat(
        messages,
        add_generation_prompt=opens_turn(add_generation_prompt, continue_final_message),
        continue_final_message=continue_final_message,
        chat_template_content_format=options.chat_template_content_format,
        tools=tools,
        chat_template_kwargs=(options.default_chat_template_kwargs or {}) | variables,
        mm_processor_kwargs=mm_processor_kwargs,
        overflow=overflow,
    )


def must_reason(options: ServerOptions, prompt: Prompt) -> bool:
    """Return whether the prompt ends by opening the model's reasoning."""
    reasoning = REASONING_PARSERS.get(options.reasoning_parser or "")
    return reasoning is not None and reasoning.is_opened_by(prompt.text or "")


def plan(
    options: ServerOptions,
    params: SamplingParams,
    prompt: Prompt,
    *,
    tools: Any,
    continued: str | None,
    **choices: Any,
) -> tuple[SamplingParams, Callable[[], AnswerParser]]:
    """Plan a chat's answers by its format's own parser, or else by those that the server names."""
    if prompt.answer_format is not None:
        return prompt.answer_format.plan(params, **choices)
    return plan_answers(
        params,
        prompt.text,
        tools=tools,
        continued=continued,
        enable_auto_tool_choice=options.enable_auto_tool_choice,
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
        **choices,
    )
