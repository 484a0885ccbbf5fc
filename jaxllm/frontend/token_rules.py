"""Turns allowed_token_ids, bad_words and thinking_token_budget into rules on token ids."""

import reprlib
from collections.abc import Callable, Sequence

from jaxllm.config.reasoning import ReasoningMarkers
from jaxllm.frontend.prompt import checked_token_ids
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import ThinkingBudget, TokenRules
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.token_ids import ID_BYTES, TokenIds

# Each of a request's `n` sequences gets its own copy.
MAX_IDS_OF_ALL_SAMPLES = 2**24

type Encode = Callable[[str], list[int]]


def rules_of(
    params: SamplingParams,
    prompt: TokenIds,
    vocab_size: int,
    encode: Encode,
    markers: ReasoningMarkers | None,
) -> TokenRules | None:
    """Return the request's rules, if it has any. `encode` adds no special tokens."""
    budget = params.thinking_token_budget
    if params.allowed_token_ids is None and not params.bad_words and budget is None:
        return None

    def checked(name: str, text: str) -> list[int]:
        if not text.strip() or not (token_ids := encode(text)):
            raise RequestError(f"{name} has {reprlib.repr(text)}, which is blank.")
        return checked_token_ids(name, token_ids, vocab_size)

    allowed = checked_token_ids("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
    # A word has other tokens at the start of a text than after a space.
    spellings = {space + word.lstrip() for word in params.bad_words or () for space in ("", " ")}
    words = [checked("bad_words", each) for each in sorted(spellings)]
    if allowed and {word[0] for word in words if len(word) == 1}.issuperset(allowed):
        raise RequestError("bad_words rules out every token of allowed_token_ids. Allow more.")
    if params.n * (count := len(allowed) + sum(map(len, words))) > MAX_IDS_OF_ALL_SAMPLES:
        raise RequestError(
            f"n ({params.n}) times the {count} tokens of allowed_token_ids and bad_words may be at "
            f"most {MAX_IDS_OF_ALL_SAMPLES}. Split it into several requests."
        )
    thinking = None
    if budget is not None:
        if markers is None:
            raise RequestError(
                "thinking_token_budget needs to know how the model marks its reasoning. Start with "
                "--reasoning-parser or --reasoning-config (in Python, reasoning_config=)."
            )
        opener, ending = (checked("The reasoning's marker", each) for each in markers[:2])
        closer = (
            checked("The reasoning's marker", markers.closer) if markers.closer else ending[-1:]
        )
        start = _end_of_last(prompt, opener)
        spent = len(prompt) - start if start > _end_of_last(prompt, closer) else None
        thinking = ThinkingBudget(
            tokens=budget, opener=opener, closer=closer, ending=ending, spent=spent
        )
    return TokenRules(
        vocab_size=vocab_size, allowed_token_ids=allowed, bad_words=words, thinking=thinking
    )


def _end_of_last(prompt: TokenIds, marker: Sequence[int]) -> int:
    """Return the position after the marker's last occurrence, or 0."""
    wanted, end = TokenIds.of(marker).data, len(prompt.data)
    while (at := prompt.data.rfind(wanted, 0, end)) > 0 and at % ID_BYTES:
        end = at + len(wanted) - 1
    return 0 if at < 0 else at // ID_BYTES + len(marker)
