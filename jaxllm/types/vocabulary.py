"""The tokenizer as llguidance needs it, to check grammars (frontend) and follow them (engine)."""

from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct

# llguidance's own fuel bounds the work of a compilation and of each mask. Its 2,000 items in a row
# would end an object of 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
# Or it forces the tokenizer's spelling of fixed text, and fails on text such as "<think>".
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'
_MAX_COMPLAINT_CHARACTERS = 300


class Vocabulary(Struct, kw_only=True, dict=True, eq=False):
    definition: str  # tokenizer.json, or "byte" for a token for each byte
    size: int  # the model's, which may be more or less than the tokenizer's
    eos_token_ids: list[int]  # at least one; all are in the tokenizer

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self.definition, eos_token=self.eos_token_ids)

    def prepare(self) -> None:
        """Build the tokenizer now, as a server does: it holds the GIL for about a second."""
        _ = self.tokenizer

    def matcher(self, grammar: str) -> LLMatcher:
        """Compile a Lark grammar anew: copies of a matcher would share a lock and a budget."""
        return LLMatcher(self.tokenizer, grammar + _ANY_SPELLING, log_level=0, limits=_LIMITS)

    def fault(self, grammar: str) -> str:
        """Return a grammar's error message, or an empty string if it is valid."""
        matcher = self.matcher(grammar)
        matcher.compute_bitmask()  # some grammars compile, and allow no first token
        return complaint(matcher)


def complaint(matcher: LLMatcher) -> str:
    """Return a matcher's error message, shortened and without the excerpt of its grammar."""
    first, *rest = matcher.get_error().split("\n")
    if first == "NoExtensionBias":
        return "no token can come next"
    first = first.removeprefix("at 1(8): ").partition("; following special")[0]
    text = first + "".join(
        line.removeprefix("error:") for line in rest if line.startswith("error:")
    )
    half = _MAX_COMPLAINT_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
