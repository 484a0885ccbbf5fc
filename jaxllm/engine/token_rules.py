"""Masks for allowed_token_ids, bad_words and thinking_token_budget, alone or under a grammar."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from jaxllm.types.errors import GenerationError
from jaxllm.types.requests import EngineRequest, ThinkingBudget
from jaxllm.types.step import Mask


class _Thought:
    """Counts the tokens of a thought, and says what must end it once they reach the budget."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._length = budget.spent  # None outside a thought
        self._num_forced = 0

    @property
    def forced(self) -> int | None:
        is_due = self._length is not None and self._length >= self._budget.tokens
        return self._budget.ending[self._num_forced] if is_due else None

    def advance(self, output: list[int]) -> None:
        budget = self._budget
        if self._length is None:
            self._length = 0 if _ends_with(output, budget.opener) else None
            return
        self._num_forced = self._num_forced + 1 if output[-1] == self.forced else 0
        self._length += 1
        is_closed = not self._num_forced and _ends_with(output, budget.closer)
        if is_closed or self._num_forced == len(budget.ending):
            self._length, self._num_forced = None, 0


class TokenFilter:
    """Follows an answer's tokens, and narrows the choice of the next by the request's rules."""

    def __init__(self, request: EngineRequest) -> None:
        assert request.rules is not None
        rules, self._sampler = request.rules, request.sampler
        self._size, self._output = rules.vocab_size, list[int]()
        self._thought = _Thought(rules.thinking) if rules.thinking else None
        self._last_after = defaultdict[tuple[int, ...], list[int]](list)  # by a word's beginning
        for *start, last in rules.bad_words:
            self._last_after[tuple(start)].append(last)
        never = self._last_after.pop((), [])
        self._lengths = {len(start) for start in self._last_after}
        self._everything = self._bits((), invert=True)
        self._always: np.ndarray | None = None
        if rules.allowed_token_ids or never:
            listed = rules.allowed_token_ids
            allowed = self._bits(listed) if listed else self._everything
            self._always = allowed & self._bits(never, invert=True)
        self._always_mask = None if self._always is None else self._always.tobytes()

    def advance(self, token_id: int) -> None:
        self._output.append(token_id)
        if self._thought:
            self._thought.advance(self._output)

    def narrow(self, mask: Mask | None) -> Mask | None:
        """Return the part of a grammar's mask that the rules allow. None allows all."""
        forced = self._thought.forced if self._thought else None
        if forced is not None and (mask is None or mask[forced >> 3] >> (forced & 7) & 1):
            return self._bits([forced]).tobytes()
        starts = (tuple(self._output[-length:]) for length in self._lengths)
        banned = [last for start in starts for last in self._last_after.get(start, ())]
        if self._always is None and not banned:
            return mask
        is_early = mask is None and len(self._output) < self._sampler.min_tokens
        if mask is None and not banned and not is_early:
            return self._always_mask
        bits = self._everything if self._always is None else self._always
        bits = bits if mask is None else bits & np.frombuffer(mask, np.uint8)
        bits = bits & self._bits(banned, invert=True) if banned else bits
        if not bits.any():
            raise GenerationError(
                f"No token can come after {len(self._output)} tokens: allowed_token_ids, bad_words "
                "and any structured output rule out all of them together. Allow more."
            )
        if is_early:  # a mask takes the place of min_tokens
            going_on = bits & self._bits(self._sampler.held_token_ids, invert=True)
            bits = going_on if going_on.any() else bits
        return bits.tobytes()

    def _bits(self, token_ids: Sequence[int], *, invert: bool = False) -> np.ndarray:
        chosen = np.full(self._size, invert)
        chosen[np.array(token_ids, int)] = not invert
        return np.packbits(chosen, bitorder="little")


class RuleMatcher:
    """The `Matcher` of a request with rules and no grammar. Its masks are ready at once."""

    is_quick = False  # so nothing waits for it

    def __init__(self, request: EngineRequest) -> None:
        self._filter = TokenFilter(request)
        self.mask = settled_mask(self._filter, None)

    def advance(self, token_id: int) -> None:
        self._filter.advance(token_id)
        self.mask = settled_mask(self._filter, None)


def settled_mask(rules: TokenFilter | None, mask: Mask | None) -> Future[Mask | None]:
    """Return a finished future of the mask, narrowed by any rules."""
    future: Future[Mask | None] = Future()
    try:
        future.set_result(rules.narrow(mask) if rules else mask)
    except GenerationError as error:
        future.set_exception(error)
    return future


def _ends_with(output: list[int], marker: list[int]) -> bool:
    return output[-len(marker) :] == marker
