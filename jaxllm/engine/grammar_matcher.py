"""Structured output: computes each request's next token mask, off the engine's loop."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
from llguidance import LLExecutor, LLMatcher

from jaxllm.engine.batching_pool import BatchingPool, Job
from jaxllm.engine.token_rules import RuleMatcher, TokenFilter, settled_mask
from jaxllm.types.errors import GenerationError
from jaxllm.types.requests import EngineRequest
from jaxllm.types.step import Mask, mask_size
from jaxllm.types.vocabulary import Vocabulary, complaint

# After a mask that took more processor time than this, no step waits for the sequence's next one.
QUICK_SECONDS = 0.002
# A step that the devices have already finished still waits this long, or on a small model every
# mask would be late.
GRACE_SECONDS = 0.001
# It waits on while masks keep coming, up to this long for each. Most take a twentieth of that.
GRACE_SECONDS_PER_MASK = 0.000_25
_POLL_SECONDS = 0.0005


class Workers(NamedTuple):
    """A thread pool for each kind of grammar work, so that none queues behind a slower kind."""

    quick: BatchingPool  # masks that a step waits for
    fresh: Executor  # ordinary compilations
    slow: Executor

    @classmethod
    def threads(cls) -> Self:
        """Create the pools. Their threads start when first used."""
        count = max(2, min(4, (os.cpu_count() or 1) // 4))  # more would only queue for the GIL
        fresh, slow = (
            ThreadPoolExecutor(count, f"jaxllm-{pool}-masks") for pool in cls._fields[1:]
        )
        return cls(BatchingPool(count, "jaxllm-quick-masks"), fresh, slow)

    def close(self) -> None:
        for pool in self:
            pool.shutdown(wait=False, cancel_futures=True)


class GrammarMatcher:
    """Tracks a request's place in its grammar, across preemption.

    It sees only the tokens that the client is sent. `mask` is the future of the next token's mask.
    """

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary, workers: Workers) -> None:
        assert request.constraint is not None
        self._request, self._constraint = request, request.constraint
        self._vocabulary, self._workers = vocabulary, workers
        self._awaited = request.constraint.start_after  # None once the grammar is in force
        self._matcher: LLMatcher | None = None
        self._num_generated = 0
        self._size = mask_size(vocabulary.size)
        self._nothing = bytes(self._size)
        is_special = vocabulary.tokenizer.is_special_token
        self._text_stops = [each for each in request.stop_token_ids if not is_special(each)]
        self._last_was_quick = False
        self._words = np.zeros(-(-vocabulary.tokenizer.vocab_size // 32), np.uint32)
        self._address = self._words.ctypes.data
        self._made_from: tuple[bytes, bool, bool] | None = None  # all that decided the last mask
        self._last_mask = self._nothing
        self._filter = TokenFilter(request) if request.rules else None
        self._request_mask(None)

    def advance(self, token_id: int) -> None:
        """Consume the token that was sampled under the last mask, and request the next mask."""
        self._num_generated += 1
        if self._filter:
            self._filter.advance(token_id)
        if token_id == self._awaited:
            self._awaited = None
        self._request_mask(token_id)

    def _request_mask(self, token_id: int | None) -> None:
        self.is_quick = self._last_was_quick
        self.mask: Future[Mask | None] | Job[Mask | None]  # of the next token; None allows all
        if self._awaited is None:
            self.mask = self._pool().submit(self._compute, token_id)
            return
        mask = None
        if self._constraint.ignored_token_ids:
            mask = self._without_endings(bytearray(b"\xff") * self._size)
        self.mask = settled_mask(self._filter, mask)

    def _pool(self) -> Executor | BatchingPool:
        if self._matcher is None and not self._constraint.compiles_slowly:
            return self._workers.fresh
        return self._workers.quick if self.is_quick else self._workers.slow

    def _compute(self, token_id: int | None) -> Mask | None:
        if token_id is None or self._matcher is None:
            self._matcher, token_id = self._vocabulary.matcher(self._constraint.grammar), None
        matcher, started = self._matcher, time.thread_time()
        if token_id is not None and self.is_quick:
            matcher.consume_token(token_id)
        elif token_id is not None:  # only a batch lets go of the GIL, so it gets an idle partner
            LLExecutor(1).consume_token_par(
                [(matcher, token_id), (self._vocabulary.matcher(""), 0)]
            )
        # `compute_bitmask` takes ten times as long for a mask that is at hand.
        matcher.unsafe_compute_mask_ptr(self._address, self._words.nbytes)
        bits = self._words.tobytes()
        # Within a string most masks are the same. One object for them is also quick to compare.
        facts = bits, matcher.is_accepting(), self._is_before_min_tokens()
        if facts != self._made_from or matcher.is_error():
            self._made_from, self._last_mask = facts, bytes(self._mask_of(bits, matcher))
        self._last_was_quick = time.thread_time() - started < QUICK_SECONDS
        return self._filter.narrow(self._last_mask) if self._filter else self._last_mask

    def _mask_of(self, bits: bytes, matcher: LLMatcher) -> bytearray:
        # The tokenizer may have tokens that the model lacks, and the model padding.
        mask = bytearray(bits[: self._size].ljust(self._size, b"\0"))
        mask[-1] &= 0xFF >> -self._vocabulary.size % 8
        if matcher.is_accepting():
            for each in self._request.stop_token_ids:
                mask[each >> 3] |= 1 << (each & 7)
        else:
            mask = self._without(self._text_stops, mask)
        if matcher.is_error() or mask == self._nothing:
            raise GenerationError(
                f"The structured output could not go on after {self._num_generated} tokens: "
                f"{complaint(matcher) or 'no token can come next'}. Simplify its schema or grammar."
            )
        return self._without_endings(mask)

    def _is_before_min_tokens(self) -> bool:
        return self._num_generated < self._request.sampler.min_tokens

    def _without_endings(self, mask: bytearray) -> bytearray:
        mask = self._without(self._constraint.ignored_token_ids, mask)
        if self._is_before_min_tokens():
            return self._without(self._request.sampler.held_token_ids, mask)
        return mask

    def _without(self, token_ids: list[int], mask: bytearray) -> bytearray:
        """Return the mask without these tokens, or unchanged if it would then allow nothing."""
        if not token_ids:
            return mask
        rest = mask.copy()
        for each in token_ids:
            rest[each >> 3] &= ~(1 << (each & 7))
        return mask if rest == self._nothing else rest


type Matcher = GrammarMatcher | RuleMatcher


def await_quick_masks(
    matchers: Iterable[Matcher], pool: BatchingPool, devices_are_busy: Callable[[], bool]
) -> None:
    """Wait for the masks that are expected soon, as long as that delays other requests little."""
    masks = [matcher.mask for matcher in matchers if matcher.is_quick]
    deadline = time.monotonic() + GRACE_SECONDS
    latest, num_queued = deadline + GRACE_SECONDS_PER_MASK * len(masks), pool.num_queued
    pool.start()
    for mask in reversed(masks):  # the last to be asked for, or each mask would wake this thread
        while not pool.wait(mask, _POLL_SECONDS):
            if pool.num_queued < num_queued:
                deadline = min(time.monotonic() + GRACE_SECONDS, latest)
                num_queued = pool.num_queued
            if time.monotonic() > deadline and not devices_are_busy():
                pool.start_all()  # nobody will look again whether one of them is stuck
                return
