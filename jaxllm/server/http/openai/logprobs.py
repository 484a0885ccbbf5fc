"""Log probabilities in the three shapes that the API has for them."""

from collections.abc import Sequence
from typing import Any

from jaxllm.frontend.tokenizer.detokenizer import Pieces
from jaxllm.server.http.long_json import Array, in_parts
from jaxllm.types.outputs import PositionLogprobs

LOWEST = -9999.0  # JSON has no infinity and no NaN; OpenAI and vLLM send this


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST else LOWEST


class TokenFormatter:
    """Writes tokens as their text, or as their ids if asked to or if there is no tokenizer."""

    def __init__(self, pieces: Pieces | None, *, as_ids: bool) -> None:
        self._pieces = pieces
        self._as_ids = as_ids

    def name(self, token_id: int) -> str:
        if self._as_ids or self._pieces is None:
            return f"token_id:{token_id}"
        return self._pieces.text(token_id)

    def entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        """Return a token's entry.

        It has the token's own bytes, which may be part of a character.
        """
        data = None
        if self._pieces is not None:
            piece = self._pieces[token_id]
            data = list(piece.encode() if isinstance(piece, str) else piece)
        return {"token": self.name(token_id), "logprob": _finite(logprob), "bytes": data}


class CompletionLogprobs:
    """Formats the logprobs of one choice, delta by delta."""

    def __init__(self, formatter: TokenFormatter) -> None:
        self._formatter = formatter
        self._offset = 0

    def next(
        self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None]
    ) -> dict[str, Any]:
        """Format the next tokens. Encode the result before the next call: offsets carry on."""
        return {
            "text_offset": in_parts(self._advance, token_ids),
            "token_logprobs": in_parts(_own_logprob, token_ids, positions),
            "tokens": in_parts(self._formatter.name, token_ids),
            "top_logprobs": in_parts(self._by_name, positions),
        }

    def _advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._formatter.name(token_id))
        return start

    def _by_name(self, position: PositionLogprobs | None) -> dict[str, float] | None:
        if position is None:
            return None
        # Parts of characters all read U+FFFD. The likeliest stays, so the maximum is the true one.
        top: dict[str, float] = {}
        for token_id, entry in position.items():
            name = self._formatter.name(token_id)
            top[name] = max(_finite(entry.logprob), top.get(name, LOWEST))
        return top


def _own_logprob(token_id: int, position: PositionLogprobs | None) -> float | None:
    return None if position is None else _finite(position[token_id].logprob)


def chat_logprobs(
    formatter: TokenFormatter,
    token_ids: Sequence[int],
    positions: Sequence[PositionLogprobs],
    count: int,
) -> Array:
    def content(token_id: int, position: PositionLogprobs) -> dict[str, Any]:
        # A position holds one entry more than was asked for if its token is not a likeliest one.
        top = [id for id in position if id != token_id or len(position) == count]
        top.sort(key=lambda id: position[id].rank or 0)
        entry = formatter.entry(token_id, position[token_id].logprob)
        entry["top_logprobs"] = [formatter.entry(id, position[id].logprob) for id in top]
        return entry

    return in_parts(content, token_ids, positions)


def prompt_logprobs(positions: Sequence[PositionLogprobs | None] | None) -> Array | None:
    return None if positions is None else in_parts(_by_id, positions)


def _by_id(position: PositionLogprobs | None) -> dict[int, Any] | None:
    if position is None:
        return None
    return {
        id: {"logprob": _finite(at.logprob), "rank": at.rank, "decoded_token": at.decoded_token}
        for id, at in position.items()
    }
