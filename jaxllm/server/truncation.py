"""Applies `truncate_prompt_tokens`, on any protocol."""

from jaxllm.frontend import Overflow, Prompt
from jaxllm.types.errors import RequestError


def overflow_for(truncate_prompt_tokens: int | None, *, keep_first: bool) -> Overflow:
    """Return which end of an overlong text to tokenize: the one that `truncate` will keep."""
    if truncate_prompt_tokens is None:
        return Overflow.REFUSE
    return Overflow.KEEP_FIRST if keep_first else Overflow.KEEP_LAST


def truncate(prompt: Prompt, kept: int, *, keep_first: bool) -> Prompt:
    length = len(prompt.token_ids)
    if length <= kept:
        return prompt
    if prompt.tiles:
        raise RequestError(
            f"The prompt has {length} tokens, and truncate_prompt_tokens cannot cut it to {kept} "
            "as it has images. Shorten it."
        )
    start = 0 if keep_first else length - kept
    return Prompt(prompt.token_ids[start : start + kept])
