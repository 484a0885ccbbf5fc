"""`truncate_prompt_tokens`, for both protocols."""

from jaxllm.frontend import Overflow, Prompt
from jaxllm.types.errors import RequestError


def overflow_for(truncate_prompt_tokens: int | None, *, keep_first: bool) -> Overflow:
    """So that only the end of a long text that `truncated` will keep is tokenized."""
    if truncate_prompt_tokens is None:
        return Overflow.REFUSE
    return Overflow.KEEP_FIRST if keep_first else Overflow.KEEP_LAST


def truncated(prompt: Prompt, kept: int, *, keep_first: bool) -> Prompt:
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
