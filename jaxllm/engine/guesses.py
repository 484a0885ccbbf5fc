"""Guesses a sequence's next tokens, for a step to verify beside the one that it must compute."""

from itertools import cycle, islice

from jaxllm.engine.sequence import Sequence
from jaxllm.types.step import Speculation
from jaxllm.types.token_ids import ID_BYTES, TokenIds


def guess(sequence: Sequence, most: int, speculation: Speculation) -> list[int]:
    """Up to `most` tokens. Those that a draft model is to fill in are zeros."""
    if most < 1 or not _can_verify(sequence):
        return []
    most = min(most, speculation.guesses)
    if speculation.lookup is None:
        return [0] * most
    raw = sequence.token_bytes
    if not raw:
        raw += sequence.request.prompt_token_ids.data
    raw += TokenIds.of(sequence.tokens(len(raw) // ID_BYTES, sequence.length)).data
    shortest, longest = speculation.lookup
    after = None
    for length in range(shortest, min(longest, sequence.length - 1) + 1):
        if (found := _last_repeat(raw, length)) is None:
            break
        after = found
    if after is None:
        return []
    following = sequence.tokens(after, after + most)
    return list(islice(cycle(following), most))  # a short loop goes round again


def _can_verify(sequence: Sequence) -> bool:
    """A mask or a penalty depends on the tokens before, which the same step would be drawing."""
    request, sampler = sequence.request, sequence.request.sampler
    penalised = sampler.presence_penalty or sampler.frequency_penalty
    return not (request.constraint or penalised or sampler.repetition_penalty != 1)


def _last_repeat(raw: bytearray, length: int) -> int | None:
    """The index just past the latest earlier copy of the last `length` tokens."""
    tail, end = raw[-length * ID_BYTES :], len(raw) - ID_BYTES
    while (start := raw.rfind(tail, 0, end)) >= 0:
        if start % ID_BYTES == 0:
            return start // ID_BYTES + length
        end = start + len(tail) - 1
    return None
