"""Checks a request's structured output against the tokenizer, before the engine sees it."""

import json
import reprlib
import threading
import time
from functools import cache, partial
from typing import Any

from jaxllm.frontend.cache_scope import scoped_cache
from jaxllm.frontend.grammars import call_names, strict_calls, trial
from jaxllm.frontend.grammars.lark import grammar_of, without_special_tokens
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import Constraint
from jaxllm.types.structured import CallNamesParams, StructuredOutputsParams
from jaxllm.types.vocabulary import Vocabulary

# Each of a request's `n` sequences compiles the grammar anew.
MAX_GRAMMAR_CHARACTERS_OF_ALL_SAMPLES = 2**25
_REMEMBERED_GRAMMARS = 64
_SLOW_COMPILE_SECONDS = 0.05


class _Compilation:
    """Compiles one grammar once, however many requests wait for it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._run = cache(partial(_compile, vocabulary, grammar))
        self._running = threading.Lock()

    def result(self) -> tuple[str, float]:
        with self._running:
            return self._run()


class Constraints:
    """Builds and checks grammars for `backend`, a `tokenizers` tokenizer. It is thread-safe."""

    def __init__(self, backend: Any, vocab_size: int, eos_token_ids: set[int]) -> None:
        self.vocabulary: Vocabulary | None = None  # once prepared
        self._backend, self._vocab_size = backend, vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._why_unusable: str | None = None
        self._preparing = threading.Lock()
        self._compilation = scoped_cache(_REMEMBERED_GRAMMARS)(_Compilation)
        self._looking_up = threading.Lock()

    def prepare(self) -> Vocabulary | None:
        """Build llguidance's vocabulary, once. Returns None if the tokenizer does not suit it."""
        with self._preparing:
            if not self.vocabulary and not self._why_unusable:
                try:
                    self.vocabulary = self._new_vocabulary()
                except ValueError as error:
                    self._why_unusable = str(error)[:200]
            return self.vocabulary

    def of(self, params: StructuredOutputsParams, n: int, ignored: list[int]) -> Constraint:
        if (vocabulary := self.prepare()) is None:
            raise RequestError(
                f"Structured output cannot use this model's tokenizer: {self._why_unusable}."
            )
        if isinstance(params, CallNamesParams):
            grammar = call_names.grammar_of(params, self._special_id)
        elif isinstance(params, strict_calls.StrictCallsParams):
            grammar = strict_calls.grammar_of(params, self._special_id)
        else:
            grammar = grammar_of(params, lambda text: self._special_id(text) is not None)
        if n * len(grammar) > MAX_GRAMMAR_CHARACTERS_OF_ALL_SAMPLES:
            raise RequestError(
                f"n ({n}) times the grammar's {len(grammar)} characters may be at most "
                f"{MAX_GRAMMAR_CHARACTERS_OF_ALL_SAMPLES}. Split it into several requests."
            )
        with self._looking_up:
            compilation = self._compilation(vocabulary, grammar)
        fault, seconds = compilation.result()
        if fault:
            raise RequestError(f"{params.subject} cannot be used: {fault}.")
        return Constraint(
            grammar=grammar,
            compiles_slowly=seconds > _SLOW_COMPILE_SECONDS,
            start_after=self._token_id(params.start_after),
            ignored_token_ids=ignored,
        )

    def _new_vocabulary(self) -> Vocabulary:
        known = [each for each in self._eos_token_ids if self._backend.id_to_token(each)]
        if not known:
            raise ValueError("it has no end-of-sequence token")
        vocabulary = Vocabulary(
            definition=_definition(self._backend), size=self._vocab_size, eos_token_ids=known
        )
        vocabulary.prepare()
        return vocabulary

    def _special_id(self, text: str) -> int | None:
        assert self.vocabulary is not None
        token_id = self._backend.token_to_id(text)
        is_special = token_id is not None and self.vocabulary.tokenizer.is_special_token(token_id)
        return token_id if is_special else None

    def _token_id(self, token: str | int | None) -> int | None:
        token_id = self._backend.token_to_id(token) if isinstance(token, str) else token
        if token is not None and (token_id is None or token_id >= self._vocab_size):
            raise RequestError(
                f"start_after must be one token of this model; {reprlib.repr(token)} is not."
            )
        return token_id


def _compile(vocabulary: Vocabulary, grammar: str) -> tuple[str, float]:
    """Return the grammar's error, or "", and the processor time that compiling it takes."""
    fault = trial.fault(without_special_tokens(grammar))
    started = time.thread_time()
    return fault or vocabulary.fault(grammar), time.thread_time() - started


def _definition(backend: Any) -> str:
    """Return the tokenizer as JSON, with any Metaspace decoder as the Replace llguidance needs."""
    text: str = backend.to_str()
    if "Metaspace" not in repr(backend.decoder):
        return text
    definition = json.loads(text)
    decoder = definition["decoder"]
    for step in decoder.get("decoders", [decoder]):
        if step["type"] == "Metaspace":
            step.update(type="Replace", pattern={"String": step["replacement"]}, content=" ")
    return json.dumps(definition)
