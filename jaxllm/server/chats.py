"""Applies the server's options to a chat's prompt and to its parsing, on any protocol."""

from collections.abc import Callable
from typing import Any

from jaxllm.frontend import Frontend, Overflow, Prompt
from jaxllm.frontend.chat.messages import checked_messages
from jaxllm.frontend.tools import REASONING_PARSERS, AnswerParser, plan_answers
from jaxllm.frontend.tools.definitions import checked_tools
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.sampling import SamplingParams


def check_defaults(frontend: Frontend, options: ServerOptions) -> None:
    """Refuse bad --default-chat-template-kwargs at the start, as they would fail every chat."""
    try:
        frontend.check_template_kwargs(options.default_chat_template_kwargs)
    except RequestError as error:
        raise ConfigError(f"--default-chat-template-kwargs: {error} Leave that out.") from None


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
    return reasoning is not None and (prompt.text or "").rstrip().endswith(reasoning.opener)


def plan(
    options: ServerOptions, params: SamplingParams, prompt: Prompt, **tool_options: Any
) -> tuple[SamplingParams, Callable[[], AnswerParser]]:
    """Call `plan_answers` with the server's parsers and the request's tool options."""
    return plan_answers(
        params,
        prompt.text,
        enable_auto_tool_choice=options.enable_auto_tool_choice,
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
        **tool_options,
    )
