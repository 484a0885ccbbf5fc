"""Tokenizes text of any length, with time and memory that the model's context bounds."""

import re
import string
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from itertools import chain, islice

from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.types import checks
from jaxllm.types.errors import RequestError

# Longer text than both of these allow is never tokenized.
MAX_CHARACTERS = 2**20
MAX_CHARACTERS_PER_TOKEN = 32
# The tokenizer needs 100 to 400 bytes for each byte of text.
MAX_BYTES_AT_ONCE = 2**22
SHORT_TEXT_BYTES = 2**16  # is tokenized whole, and never waits
PIECE_CHARACTERS = 2**15

_BYTES_PER_TOKEN = 6  # more than most text has, so that a prompt that fits is tokenized once
_TOKENS_NEAR_A_CUT = 256  # may differ from those of the whole text
_CHARACTERS_AROUND_A_CUT = 256
_CUTS_TO_TRY = 8
# Tokens take digits in threes, and a repeated character in powers of two.
_PERIOD_OF_RUNS = 3 * 256
_END_OF_WORD = re.compile(r"(?<=\w)(?=\W)")


class PromptTooLongError(RequestError):
    """The prompt cannot fit the context, which was known before all of it was tokenized."""


class Overflow(Enum):
    """What to do with a text that is far longer than the context."""

    REFUSE = auto()
    # More than a context's worth of tokens is kept, for the caller to truncate.
    KEEP_FIRST = auto()
    KEEP_LAST = auto()
    KEEP_ALL = auto()


class TextEncoder:
    """Tokenizes prompts, with a limit on the bytes in progress at once. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._tokenizer = tokenizer
        self._bytes_in_use = 0
        self._freed = threading.Condition()

    def encode(self, text: str, *, add_special_tokens: bool, overflow: Overflow) -> list[int]:
        size = max(SHORT_TEXT_BYTES, _BYTES_PER_TOKEN * self.max_model_len)
        if len(text) <= size and len(checks.text("prompt", text).encode()) <= size:
            return self._encode(text, add_special_tokens)
        if overflow in (Overflow.REFUSE, Overflow.KEEP_ALL):
            self._check_characters(len(text))
            checks.text("prompt", text)
        if overflow is Overflow.KEEP_ALL:
            return self._in_pieces(text, add_special_tokens)
        part = self._filling_the_context(text, from_end=overflow is Overflow.KEEP_LAST)
        if overflow is Overflow.REFUSE and len(part) < len(text):
            raise self._too_long(f"more than that in its first {len(part)} characters")
        return self._encode(part, add_special_tokens)

    def encode_parts(self, parts: Sequence[str | int], *, overflow: Overflow) -> list[int]:
        """Tokenize each text by itself, between token ids, within the limits of one prompt."""
        if overflow in (Overflow.REFUSE, Overflow.KEEP_ALL):
            self._check_characters(sum(len(part) for part in parts if isinstance(part, str)))
        encode = cache(partial(self.encode, add_special_tokens=False, overflow=overflow))
        step = -1 if overflow is Overflow.KEEP_LAST else 1
        encoded: list[list[int]] = []
        num_tokens = length = 0
        for part in parts[::step]:
            is_full = num_tokens > self.max_model_len and length > SHORT_TEXT_BYTES
            if is_full and overflow is Overflow.REFUSE:
                raise self._too_long(f"more than that in its first {length} characters")
            if is_full and overflow is not Overflow.KEEP_ALL:
                break
            encoded.append(encode(part) if isinstance(part, str) else [part])
            num_tokens += len(encoded[-1])
            length += len(part) if isinstance(part, str) else 0
        return list(chain.from_iterable(encoded[::step]))

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Return the ids between those that the tokenizer adds to a text."""
        before, after = self._special_tokens()
        return [*before, *token_ids, *after]

    def _filling_the_context(self, text: str, *, from_end: bool) -> str:
        """Return an end of the text with surely more tokens than the context, or all of it."""
        length = num_tokens = 0
        while length < len(text) and num_tokens < self.max_model_len:
            self._check_characters(length)
            start, length = length, length + PIECE_CHARACTERS
            piece = text[-length : len(text) - start] if from_end else text[start:length]
            num_tokens += len(self._encode(checks.text("prompt", piece))) - _TOKENS_NEAR_A_CUT
        if length >= len(text):
            return text
        return checks.text("prompt", _tail(text, length)) if from_end else text[:length]

    def _check_characters(self, count: int) -> None:
        if count > (limit := max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self.max_model_len)):
            raise self._too_long(f"{count} characters to tokenize, and the limit is {limit}")

    def _too_long(self, amount: str) -> PromptTooLongError:
        # Libraries recognize this error by its first words, which are OpenAI's.
        return PromptTooLongError(
            f"This model's maximum context length is {self.max_model_len} tokens, but the prompt "
            f"has {amount}. Shorten the prompt or raise --max-model-len."
        )

    def _in_pieces(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids, start = [], 0
        for near in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            ends = _END_OF_WORD.finditer(text, near, near + PIECE_CHARACTERS // 2)
            cuts = (match.start() for match in islice(ends, _CUTS_TO_TRY))
            if cut := next((cut for cut in cuts if self._changes_no_token(text, cut)), None):
                token_ids += self._encode(text[start:cut])
                start = cut
        token_ids += self._encode(text[start:])
        return self.with_special_tokens(token_ids) if add_special_tokens else token_ids

    def _changes_no_token(self, text: str, cut: int) -> bool:
        before = text[cut - _CHARACTERS_AROUND_A_CUT : cut]
        after = text[cut : cut + _CHARACTERS_AROUND_A_CUT]
        return self._encode(before) + self._encode(after) == self._encode(before + after)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer adds before a text, and those after it."""
        plain, wrapped = self._encode("a"), self._encode("a", add_special_tokens=True)
        start = wrapped.index(plain[0])
        return wrapped[:start], wrapped[start + len(plain) :]

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        with self._room_for(len(text.encode())):
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        with self._freed:
            if size > SHORT_TEXT_BYTES:
                self._freed.wait_for(lambda: self._bytes_in_use < MAX_BYTES_AT_ONCE)
            self._bytes_in_use += size
        try:
            yield
        finally:
            with self._freed:
                self._bytes_in_use -= size
                self._freed.notify_all()


def _tail(text: str, length: int) -> str:
    """Return the last `length` characters, after a few that keep their tokens unchanged.

    In a run of digits or of one character, that depends on where the run began. So its beginning
    is kept, and only whole periods are left out.
    """
    cut = start = len(text) - length
    alike = string.digits if text[cut] in string.digits else text[cut]
    while start and text[start - 1] in alike:
        piece = text[max(0, start - PIECE_CHARACTERS) : start]
        start -= len(piece) - len(piece.rstrip(alike))
    first = max(0, start - _CHARACTERS_AROUND_A_CUT)
    return text[first : start + (cut - start) % _PERIOD_OF_RUNS] + text[cut:]
