"""Proposes the tokens that followed a sequence's last n-gram when it last occurred."""

from itertools import cycle, islice

from jaxllm.speculation.proposer import TokenHistory
from jaxllm.types.step import Chunk, StepPlan
from jaxllm.types.token_ids import ID_BYTES


class NgramProposer:
    """Looks for the longest match of `shortest` to `longest` tokens, on the host."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def propose(self, sequence: TokenHistory, limit: int) -> list[int]:
        raw, after = sequence.token_bytes(), None
        for length in range(self._shortest, min(self._longest, sequence.length - 1) + 1):
            if (found := _last_repeat(raw, length)) is None:
                break
            after = found
        if after is None:
            return []
        following = sequence.tokens(after, after + limit)
        return list(islice(cycle(following), limit))  # a short loop goes round again

    def fill(self, plan: StepPlan) -> list[Chunk]:
        return plan.chunks


def _last_repeat(raw: bytearray, length: int) -> int | None:
    """Return the index just past the latest earlier copy of the last `length` tokens."""
    tail, end = raw[-length * ID_BYTES :], len(raw) - ID_BYTES
    while (start := raw.rfind(tail, 0, end)) >= 0:
        if start % ID_BYTES == 0:
            return start // ID_BYTES + length
        end = start + len(tail) - 1
    return None
