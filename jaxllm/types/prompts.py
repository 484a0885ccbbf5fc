"""The forms of a prompt, as in vLLM."""

from typing import Any, NotRequired, TypedDict


class _Extras(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any] | None]  # {"image": one, or a list}
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
    cache_salt: NotRequired[str | None]  # only prompts with the same one share cached pages


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the output


type PromptType = str | TextPrompt | TokensPrompt | list[int]
