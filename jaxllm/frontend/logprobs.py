"""The logprobs of many tokens, kept as the engine's packed rows until they are read."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, Self

import numpy as np

from jaxllm.frontend.tokenizer.detokenizer import Pieces
from jaxllm.types.logprobs import PackedLogprobs, unpack
from jaxllm.types.outputs import Logprob, PositionLogprobs
from jaxllm.types.requests import TokenLogprobs
from jaxllm.types.token_ids import TokenIds

_NO_RANK = 0


class Positions(Sequence[Any]):
    """A sequence of PositionLogprobs that are built on each read. A prompt's starts with None.

    Built, 20 logprobs take eight times the memory.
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
    def of_prompt(
        cls, rows: list[PackedLogprobs], shown: TokenIds, scored: TokenIds, pieces: Pieces | None
    ) -> Self:
        """Wrap a prompt's rows. Where the engine `scored` a stand-in image token, use -inf."""
        rows = rows.copy()
        for index in np.flatnonzero(np.asarray(shown)[1:] != np.asarray(scored)[1:]).tolist():
            row = TokenLogprobs.unpacked(rows[index])
            row.token_id, row.logprob, row.rank = shown[index + 1], -inf, _NO_RANK
            rows[index] = row.packed()
        return cls([None, *rows], pieces)

    def _built(self, packed: PackedLogprobs | None) -> PositionLogprobs | None:
        if packed is None:
            return None
        token_id, logprob, rank, top_ids, top_logprobs = unpack(packed)
        position = {token_id: Logprob(logprob, None if rank == _NO_RANK else rank)}
        for index, token_id in enumerate(top_ids):
            position[token_id] = Logprob(top_logprobs[index], index + 1)
        if self._pieces is not None:
            for token_id, entry in position.items():
                entry.decoded_token = self._pieces.text(token_id)
        return position
