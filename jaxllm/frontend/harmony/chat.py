"""The `ChatFormat` of a model whose tokenizer and template are Harmony's."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, Self

from jaxllm import environment
from jaxllm.frontend.chat import ChatTemplate, check_arguments
from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.harmony import prompts
from jaxllm.frontend.harmony.answers import HarmonyAnswers
from jaxllm.frontend.harmony.reader import MAX_HEADER_CHARACTERS
from jaxllm.frontend.harmony.tokens import (
    CALL,
    CHANNEL,
    CLOSERS,
    END_OF_TEXT,
    MESSAGE,
    NAMES,
    RETURN,
    START,
)
from jaxllm.frontend.media import Kind
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.frontend.tools.described import described_tools
from jaxllm.progress import log
from jaxllm.types import checks
from jaxllm.types.errors import RequestError

PARSER_NAMES = ("openai", "openai_gptoss")  # vLLM's, for tool calls and for reasoning

_EFFORTS = ("low", "medium", "high")
_VARIABLES = (
    *("reasoning_effort", "model_identity", "enable_thinking"),
    *("add_generation_prompt", "continue_final_message"),
)
# Without these the model would answer another question than the one that was asked.
_REFUSED_VARIABLES = {
    "documents": "Put their text in a message.",
    "builtin_tools": "Offer them as functions in tools.",
    "tools": "Give them as the request's tools.",
}


class HarmonyChat:
    """Writes prompts itself, as vLLM does, unless the user has given a template."""

    exists = True
    parser_names = PARSER_NAMES

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, ids: dict[str, int]) -> None:
        self._tokenizer, self._template, self._ids = tokenizer, template, ids
        self._stand_ins = {token_id: marker for marker, token_id in ids.items()}
        if (end_of_text := tokenizer.special_id(END_OF_TEXT)) is not None:
            self._stand_ins[end_of_text] = RETURN
        self.stop_token_ids = (ids[RETURN], ids[CALL])

    @classmethod
    def if_it_fits(cls, tokenizer: Tokenizer, template: ChatTemplate) -> Self | None:
        """Return the format, unless one of its tokens is missing or the template is another's."""
        found = {marker: tokenizer.special_id(name) for marker, name in NAMES.items()}
        ids = {marker: token_id for marker, token_id in found.items() if token_id is not None}
        source = tokenizer.pretrained.chat_template
        if len(ids) < len(NAMES) or (source and NAMES[CHANNEL] not in str(source)):
            return None
        return cls(tokenizer, template, ids)

    def checked_extras(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        variables = self._template.checked_extras(extras)
        return variables if self._template.is_users else _checked_variables(variables)

    def render(
        self,
        conversation: list[Message],
        *,
        template: str | None,
        content_format: str,
        arguments: dict[str, Any],
        extras: Mapping[str, Any] | None,
        placeholder: Callable[[Kind], str],
    ) -> str | list[str | int]:
        if template is not None or self._template.is_users:
            return self._template.render(
                conversation,
                placeholder=placeholder,
                template=template,
                content_format=content_format,
                arguments=arguments,
                extras=extras,
            )
        variables = arguments | self.checked_extras(extras)
        check_arguments(variables, content_format)
        functions = [tool["function"] for tool in described_tools(arguments["tools"])]
        system = prompts.system_message(
            identity=variables.get("model_identity", prompts.IDENTITY),
            date=environment.SYSTEM_START_DATE.read()[1] or date.today().isoformat(),
            effort=variables.get("reasoning_effort", "medium"),
            has_tools=bool(functions),
        )
        continued = bool(variables["continue_final_message"])
        messages = [system, *prompts.messages_of(conversation, functions, continued=continued)]
        parts = [part for message in messages for part in message.parts(self._ids)]
        if variables["add_generation_prompt"]:
            return [*parts, self._ids[START], "assistant"]
        return parts[:-1] if continued else parts

    def answer_format(self, token_ids: Sequence[int], tools: Any) -> HarmonyAnswers | None:
        for start in reversed(range(len(token_ids))):
            if token_ids[start] == self._ids[START]:
                opening = self._opening(token_ids[start:])
                return HarmonyAnswers(opening, described_tools(tools), self._stand_ins)
        return None  # the caller's template has another format

    def _opening(self, last_message: Sequence[int]) -> str:
        """Return the header of the prompt's last message, or nothing if that message is over."""
        if any(self._ids[closer] in last_message for closer in CLOSERS):
            return ""
        text = self._tokenizer.pieces.text
        head = last_message[:MAX_HEADER_CHARACTERS]
        written = "".join(self._stand_ins.get(each) or text(each) for each in head)
        return "".join(written.partition(MESSAGE)[:2])


def _checked_variables(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    for name, advice in _REFUSED_VARIABLES.items():
        if given.pop(name, None):
            raise RequestError(f"This model's chat format has no place for {name}. {advice}")
    if (effort := given.get("reasoning_effort", "medium")) not in _EFFORTS:
        raise RequestError(
            f"reasoning_effort must be one of {', '.join(_EFFORTS)} for this model, which always "
            f"reasons; got {reprlib.repr(effort)}."
        )
    if "model_identity" in given:
        checks.text("model_identity", given["model_identity"])
    for name, value in given.items():
        if name not in _VARIABLES or (name == "enable_thinking" and not value):
            _warn_of_unused(reprlib.repr(name))
    return given


@lru_cache(256)
def _warn_of_unused(name: str) -> None:
    log.warning(
        "The chat template variable %s has no effect: this model's format takes only "
        "reasoning_effort (low, medium or high) and model_identity.",
        name,
    )
