"""The interfaces of a chat format: how a conversation is written, and how its answers are read.

`chat.ChatTemplate` runs the model's Jinja template, and leaves answers to the server's parsers.
`harmony.HarmonyChat` is a format with a structure of its own. `mistral.MistralChat` and
`deepseek.DeepSeekChat` only write.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from jaxllm.frontend.chat.messages import Message
from jaxllm.frontend.media import Kind
from jaxllm.frontend.tools import AnswerParser
from jaxllm.types.sampling import SamplingParams


class AnswerFormat(Protocol):
    """Reads the answers to one prompt, whose tools it knows."""

    def plan(
        self, params: SamplingParams, *, tool_choice: Any = None, parallel_tool_calls: Any = None
    ) -> tuple[SamplingParams, Callable[[], AnswerParser]]:
        """Return the params to start the request with, and a factory of parsers."""


class ChatFormat(Protocol):
    @property
    def exists(self) -> bool:
        """Whether a conversation can be rendered with no template from the caller."""

    @property
    def stop_token_ids(self) -> Collection[int]:
        """The tokens that end a turn, whatever the model's files list."""

    @property
    def parser_names(self) -> tuple[str, str] | None:
        """Its --tool-call-parser and --reasoning-parser, or None if those flags choose."""

    def checked_extras(self, extras: Mapping[str, Any] | None) -> dict[str, Any]:
        """Check a request's `chat_template_kwargs`."""

    def render(
        self,
        conversation: list[Message],
        *,
        placeholder: Callable[[Kind], str],
        template: str | None,
        content_format: str,
        arguments: dict[str, Any],
        extras: Mapping[str, Any] | None,
    ) -> str | list[str | int]:
        """Return text that names its special tokens, or token ids among texts that hold none."""

    def answer_format(self, token_ids: Sequence[int], tools: Any) -> AnswerFormat | None:
        """Return the reader of this prompt's answers, or None if the format has none."""
