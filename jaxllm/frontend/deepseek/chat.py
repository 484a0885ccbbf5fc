"""The `ChatFormat` of --tokenizer-mode deepseek_v32."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from jaxllm.config.options import EngineOptions
from jaxllm.frontend.chat import ChatTemplate, check_arguments
from jaxllm.frontend.chat.messages import Message, parse_arguments
from jaxllm.frontend.deepseek import prompts
from jaxllm.frontend.media import Kind
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.frontend.tools.described import described_tools
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError, RequestError

_MODE = "--tokenizer-mode deepseek_v32"
_SWITCHES = ("thinking", "enable_thinking")
# A reasoning effort also sets `enable_thinking`, and the format has no levels.
_VARIABLES = ("add_generation_prompt", "continue_final_message", "tools", "reasoning_effort")


class DeepSeekChat:
    """Writes prompts itself, and leaves answers to the server's parsers."""

    exists = True
    stop_token_ids = ()
    parser_names = None

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, options: EngineOptions
    ) -> None:
        if options.chat_template is not None:
            raise ConfigError(f"--chat-template has no effect with {_MODE}. Leave out one of them.")
        if missing := self.missing_tokens(tokenizer):
            raise ConfigError(
                f"{_MODE} needs the token {missing[0]}, which this tokenizer lacks. Leave it out."
            )
        self._template = template

    @staticmethod
    def missing_tokens(tokenizer: Tokenizer) -> list[str]:
        id_of = tokenizer.pretrained.backend_tokenizer.token_to_id
        return [token for token in prompts.TOKENS if id_of(token) is None]

    def checked_extras(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        variables = self._template.checked_extras(extras)
        if variables.get("documents"):
            raise RequestError(
                "DeepSeek's format has no place for documents. Put them in a message."
            )
        for name in _SWITCHES:
            if not isinstance(value := variables.get(name), bool | None):
                raise RequestError(f"{name} must be true or false; got {reprlib.repr(value)}.")
        for name in variables.keys() - {*_VARIABLES, *_SWITCHES}:
            _warn_of_unused(reprlib.repr(name))
        return variables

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
        if template is not None or self._template.is_users:
            return self._template.render(
                conversation,
                placeholder=placeholder,
                template=template,
                content_format=content_format,
                arguments=arguments,
                extras=extras,
            )
        if any("text" not in part for message in conversation for part in message["content"]):
            raise RequestError("DeepSeek's format has no place for images. Send only text.")
        variables = arguments | self.checked_extras(extras)
        check_arguments(variables, content_format)
        parse_arguments(conversation)
        return prompts.write(
            conversation,
            described_tools(variables["tools"]),
            thinking=any(map(variables.get, _SWITCHES)),
            opened=bool(variables["add_generation_prompt"]),
            continued=bool(variables["continue_final_message"]),
        )

    def answer_format(self, token_ids: Sequence[int], tools: Any) -> None:
        """Return None: the parsers `deepseek_v32` and `deepseek_v3` read the answers."""


@lru_cache(256)
def _warn_of_unused(name: str) -> None:
    log.warning("The chat template variable %s has no effect in DeepSeek V3.2's format.", name)
