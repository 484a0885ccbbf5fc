"""Chat formats: chooses a chat template, and adapts a conversation to it."""

import inspect
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from jaxllm.config.text import read_text
from jaxllm.frontend.chat import kimi
from jaxllm.frontend.chat.histories import arrangements, with_calls_as_text
from jaxllm.frontend.chat.messages import Message, joined, parse_arguments, use_mistral_ids
from jaxllm.frontend.chat.template import Refusal, render
from jaxllm.frontend.chat.template_probe import (
    BARE_TOOL,
    Content,
    Render,
    Shapes,
    left_out,
    probed_shapes,
    whole_tool,
)
from jaxllm.frontend.media import Kind
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.progress import log
from jaxllm.types import checks
from jaxllm.types.errors import ConfigError, RequestError

_JINJA = re.compile(r"\{[{%]")
_CONTENT_FORMATS = {"string": Content.STRING, "openai": Content.PARTS}
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "tools", "documents"}


class ChatTemplate:
    """The model's chat templates, or the one that --chat-template puts in their place."""

    stop_token_ids = ()
    parser_names = None

    def __init__(self, tokenizer: Tokenizer, option: str | None) -> None:
        self._tokenizer = tokenizer
        pretrained = tokenizer.pretrained
        if option is not None:
            pretrained.chat_template = _from_option(option, pretrained)
        elif not pretrained.chat_template:
            pretrained.chat_template = _from_json_file(tokenizer.folder / "chat_template.json")
        self._models_own = pretrained.chat_template if option is None else None
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "messages"} - _TEMPLATE_ARGUMENTS
        self._warned_of_tools = False
        self._usual_shapes = lru_cache(64)(self._probed_shapes)

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.pretrained.chat_template)

    @property
    def is_users(self) -> bool:
        """Whether the template comes from --chat-template, or was set on the tokenizer."""
        return bool(self._tokenizer.pretrained.chat_template != self._models_own)

    def answer_format(self, token_ids: Sequence[int], tools: Any) -> None:
        """Return None: a template does not say how to read an answer."""

    def render(
        self,
        conversation: list[Message],
        *,
        placeholder: Callable[[Kind], str],
        template: str | None,
        content_format: str,
        arguments: dict[str, Any],
        extras: Mapping[str, Any] | None,
    ) -> str:
        arguments = arguments | self.checked_extras(extras)
        check_arguments(arguments, content_format)
        source = self._source(template, arguments["tools"])
        if arguments.get("documents") and "documents" not in source:
            raise RequestError(
                "The chat template has no place for documents. Put their text in a message."
            )
        parse_arguments(conversation)
        if "[TOOL_CALLS]" in source:
            use_mistral_ids(conversation)
        if kimi.MARKER in source:
            kimi.use_kimi_ids(conversation)
        if '"developer"' not in source and "'developer'" not in source:
            for message in conversation:
                if message["role"] == "developer":  # OpenAI's newer name for it
                    message["role"] = "system"
        special_tokens = self._tokenizer.pretrained.special_tokens_map
        write = partial(render, source, **special_tokens | arguments)
        try:
            shapes = self._usual_shapes(source, bool(arguments["tools"])) or probed_shapes(write)
            shapes = _overridden(shapes or Shapes(), content_format)
            if shapes.whole_tools and arguments["tools"]:
                write = partial(write, tools=list(map(whole_tool, arguments["tools"])))
            if kimi.MARKER in source and arguments["tools"]:
                write = partial(write, **kimi.tool_variables(source, write.keywords["tools"]))
            if not shapes.shows_calls and "tool_calls" not in source:
                conversation = list(map(with_calls_as_text, conversation))
            candidates = (_shaped(each, shapes, placeholder) for each in arrangements(conversation))
            return _first_accepted(candidates, write)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"The chat template failed on these messages: {str(error)[:500]!r}."
            ) from error

    def _probed_shapes(self, source: str, with_tools: bool) -> Shapes | None:
        """Probe the template with no variable of any request, so that the result holds for all."""
        variables = self._tokenizer.pretrained.special_tokens_map
        tools = [whole_tool(BARE_TOOL)] if with_tools else None
        return probed_shapes(partial(render, source, tools=tools, **variables))

    def checked_extras(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        if extras is None:
            return {}
        if not isinstance(extras, Mapping):
            raise RequestError(f"chat_template_kwargs must be a dict; got {reprlib.repr(extras)}.")
        if reserved := self._reserved.intersection(extras):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)!r}.")
        return dict(extras)

    def _source(self, template: str | None, tools: Any) -> str:
        if template is not None:
            checks.text("chat_template", template)
        elif not self.exists:
            raise RequestError(
                "This model has no chat template, so it is probably a base model. Send a plain "
                "prompt, use its instruct version, or give a template with --chat-template "
                "(chat_template= in Python)."
            )
        try:
            source = self._tokenizer.pretrained.get_chat_template(template, tools)
        except ValueError as error:  # several named templates, and no default
            raise RequestError(str(error)) from None
        if template is not None and not _JINJA.search(source):
            raise RequestError(
                f"chat_template must be the text of a Jinja template; got {reprlib.repr(source)}."
            )
        if tools and "tools" not in source and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning("The chat template has no place for tools, so the model will not see them.")
        return source


def check_arguments(arguments: Mapping[str, Any], content_format: str) -> None:
    if arguments["add_generation_prompt"] and arguments["continue_final_message"]:
        raise RequestError("continue_final_message needs add_generation_prompt=False.")
    if content_format not in ("auto", *_CONTENT_FORMATS):
        raise RequestError(
            "chat_template_content_format must be auto, string or openai; "
            f"got {reprlib.repr(content_format)}."
        )


def _overridden(shapes: Shapes, content_format: str) -> Shapes:
    if content_format == "auto":
        return shapes
    content = {"user": _CONTENT_FORMATS[content_format]}
    if content_format == "openai":
        content["tool"] = shapes.content_of("tool")
    return replace(shapes, content=content)


def _shaped(
    conversation: list[Message], shapes: Shapes, placeholder: Callable[[Kind], str]
) -> list[Message]:
    shaped = []
    for message in conversation:
        content: Any = message["content"]
        has_image = any("text" not in part for part in content)
        is_result = message["role"] == "tool"
        form = shapes.content_of("user" if has_image and is_result else message["role"])
        if form is Content.STRING:
            content = joined(content, placeholder)
        elif form is Content.ONE_PART and not has_image:
            content = [{"type": "text", "text": joined(content, placeholder)}]
        changes = {"content": content}
        if calls := message.get("tool_calls"):
            if shapes.null_beside_calls:
                changes["content"] = None
            if shapes.arguments_as_text:
                changes["tool_calls"] = list(map(_with_text_arguments, calls))
        shaped.append(message | changes)
    return shaped


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _first_accepted(candidates: Iterable[list[Message]], write: Render) -> str:
    """Render the first candidate that the template takes whole, or raise the last's error."""
    objection: Exception | None = None
    for conversation in candidates:
        try:
            text = write(conversation)
        except Refusal as refusal:
            objection = refusal
            continue
        if (lost := left_out(write, conversation)) is None:
            return text
        objection = RequestError(
            f"The chat template would leave out a message with the role "
            f"{reprlib.repr(lost['role'])}. Send its text as a user's message, or give the server "
            "a template that has this role with --chat-template."
        )
    assert objection is not None
    raise objection


def _from_option(option: str, pretrained: Any) -> str:
    path = os.path.expanduser(option)
    is_file = os.path.exists(path)
    source = read_text(Path(path)) if is_file else option
    if not _JINJA.search(source):
        problem = "holds no Jinja template" if is_file else "is neither a file nor a Jinja template"
        raise ConfigError(f"--chat-template {option[:200]!r} {problem}.")
    try:
        render(source, [{"role": "user", "content": "Hello"}], **pretrained.special_tokens_map)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"--chat-template is not valid Jinja, on line {error.lineno}: {error.message}"
        ) from None
    except Exception as error:  # it compiles, and may well accept other conversations
        log.warning("--chat-template fails on a single user message: %r", str(error))
    return source


def _from_json_file(path: Path) -> str | None:
    """Read chat_template.json, where some repositories keep a template that tokenizers miss."""
    if not path.is_file():
        return None
    try:
        return checks.text("chat_template", json.loads(read_text(path))["chat_template"])
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{path} holds no chat template ({error!r}). Repair it, or give --chat-template."
        ) from None
