"""Loads a model's tokenizer, and encodes and decodes with it from any thread."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from jaxllm.config.options import EngineOptions
from jaxllm.frontend.tokenizer import tekken
from jaxllm.frontend.tokenizer.detokenizer import Pieces
from jaxllm.frontend.tokenizer.loading import load_tokenizer
from jaxllm.hub.fetch import fetch_tokenizer
from jaxllm.interrupts import deferred_interrupt
from jaxllm.types.errors import RequestError


class Tokenizer:
    """A transformers tokenizer, whose Rust back end does the work."""

    def __init__(self, options: EngineOptions) -> None:
        self.folder = fetch_tokenizer(options)
        with deferred_interrupt():  # transformers goes on importing while it loads
            self.pretrained = load_tokenizer(self.folder, options.tokenizer or options.model)
        if options.tokenizer_mode == "mistral":
            tekken.encode_as_mistral_does(self.pretrained)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = self.pretrained.eos_token_id
        self.pieces = Pieces(self._backend)

    @cached_property
    def public(self) -> Any:
        """The tokenizer for users. They may set its chat template, as they do in vLLM.

        It gets its own back end, because a call with padding or truncation leaves them on there.
        """
        self.pretrained = copy.deepcopy(self.pretrained)
        return self.pretrained

    def special_id(self, name: str) -> int | None:
        """Return the id of the special token with this text, if there is one."""
        token_id: int | None = self._backend.token_to_id(name)
        return token_id if token_id in self.pieces.special_ids else None

    def literal(self) -> Self:
        """Return this tokenizer with no added tokens, so that the name of one is only text."""
        backend = type(self._backend)(self._backend.model)  # which shares the vocabulary
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        literal = copy.copy(self)
        literal._backend = backend
        return literal

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts side by side, with no special tokens."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.pieces.decode(token_ids)


def needed_for[T](purpose: str, part: T | None) -> T:
    """Return the tokenizer, or a part that is built on it. Refuse the request if there is none."""
    if part is None:
        raise RequestError(
            f"{purpose} is not available with --skip-tokenizer-init. Use token ids "
            "(prompt_token_ids, stop_token_ids), or start without that option."
        )
    return part
