"""The logprobs of many tokens, kept as the engine's packed rows until they are read."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any, Self

import numpy as np

from jaxllm.frontend.detokenizer import Pieces
from jaxllm.types.outputs import Logprob, PositionLogprobs
from jaxllm.types.requests import PackedLogprobs, TokenLogprobs
from jaxllm.types.token_ids import TokenIds

_NO_RANK = 0


class Positions(Sequence[Any]):
    """Reads like a list of PositionLogprobs, each built anew. A prompt's starts with None.

    Built, 20 logprobs take eight times the memory, and are 22 objects that each full pass of the
    garbage collector visits while every stream waits.
    """

    def __init__(self, rows: list[PackedLogprobs | None], pieces: Pieces | None) -> None:
        self._rows, self._pieces = rows, pieces

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[PositionLogprobs | None]:
        return map(self._built, self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Positions(self._rows[index], self._pieces)
        return self._built(self._rows[index])

    def __add__(self, later: "Positions") -> "Positions":
        return Positions(self._rows + later._rows, self._pieces)

    def extend(self, later: "Positions") -> None:
        self._rows += later._rows

    @classmethod
    def of(cls, rows: Iterable[TokenLogprobs], pieces: Pieces | None) -> Self:
        return cls([row.packed() for row in rows], pieces)

    @classmethod
    def of_prompt(
        cls, rows: list[PackedLogprobs], shown: TokenIds, scored: TokenIds, pieces: Pieces | None
    ) -> Self:
        """The engine `scored` a stand-in for an image's token that the vocabulary lacks."""
        rows = rows.copy()
        for index in np.flatnonzero(np.asarray(shown)[1:] != np.asarray(scored)[1:]).tolist():
            row = TokenLogprobs.unpacked(rows[index])
            row.token_id, row.logprob, row.rank = shown[index + 1], -inf, _NO_RANK
            rows[index] = row.packed()
        return cls([None, *rows], pieces)

    def _built(self, packed: PackedLogprobs | None) -> PositionLogprobs | None:
        if packed is None:
            return None
        row = TokenLogprobs.unpacked(packed)
        position = {row.token_id: Logprob(row.logprob, None if row.rank == _NO_RANK else row.rank)}
        likeliest = zip(row.top_token_ids, row.top_logprobs, strict=True)
        for rank, (token_id, logprob) in enumerate(likeliest, 1):
            position[token_id] = Logprob(logprob, rank)
        if self._pieces is not None:
            for token_id, entry in position.items():
                entry.decoded_token = self._pieces.text(token_id)
        return position
