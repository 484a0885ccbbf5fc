"""Renders transformers' dialect of Jinja, whose own renderer cannot be given limits."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.chat.template_budget import BudgetedSandbox, budget

MAX_SOURCE_CHARACTERS = 2**18
# Put after a message that is to be continued. Its space shows whether the template trims.
_END = "JAXLLM_CONTINUES_HERE "


class Refusal(TemplateError):
    """The template called `raise_exception` on a conversation."""


def render(
    source: str,
    messages: list[Message],
    /,
    *,
    tools: Any = None,
    documents: Any = None,
    add_generation_prompt: bool = False,
    continue_final_message: bool | str = False,
    **variables: Any,
) -> str:
    if continue_final_message:
        key = continue_final_message if isinstance(continue_final_message, str) else "content"
        messages = [*messages[:-1], messages[-1] | {key: _with_end(messages[-1].get(key))}]
    with budget():
        text = _compiled(source).render(
            variables,
            messages=messages,
            tools=None if tools is None else list(map(tool_schema, tools)),
            documents=documents,
            add_generation_prompt=add_generation_prompt,
        )
    if not continue_final_message:
        return text
    before, end, after = text.rpartition(_END.strip())
    if not end:
        raise TemplateError("it leaves out the final message, so that cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _with_end(content: Any) -> Any:
    if isinstance(content, str):
        return content + _END
    for index, part in reversed(list(enumerate(content or ()))):
        if "text" in part:
            return [*content[:index], part | {"text": part["text"] + _END}, *content[index + 1 :]]
    raise TemplateError("the final message has no text to continue")


def tool_schema(tool: Any) -> Any:
    if isinstance(tool, dict):
        return tool
    if not callable(tool):
        raise TemplateError("each tool must be a JSON schema, or a function with a docstring")
    from transformers.utils import get_json_schema  # slow to import

    return get_json_schema(tool)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise Refusal(message)


@lru_cache(64)
def _compiled(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateError(f"it has {len(source)} characters; at most {MAX_SOURCE_CHARACTERS}")
    sandbox = BudgetedSandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    del sandbox.globals["lipsum"]
    sandbox.globals["raise_exception"] = _raise
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox.from_string(sandbox.counted_tree(source))
