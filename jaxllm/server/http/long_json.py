"""Encodes JSON in pieces, so that a long array is never built, or encoded, all at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from jaxllm.server.admission.pacing import POSITIONS_IN_A_PIECE

_GAP = b"\0"  # JSON has this byte nowhere else
_ITEMS_IN_A_CALL = 2**13


class LongArray:
    """A JSON array whose items come in non-empty lists, which are made as they are encoded."""

    def __init__(self, parts: Iterable[list[Any]]) -> None:
        self.parts = parts


type Array = list[Any] | LongArray


def in_parts(make: Callable[..., Any], *columns: Sequence[Any]) -> Array:
    """Map `make` over columns with an entry for each token, lazily if they are long."""
    length, size = len(columns[0]), POSITIONS_IN_A_PIECE
    assert all(len(column) == length for column in columns)
    if length <= size:
        return list(map(make, *columns))
    return LongArray(
        list(map(make, *(column[start : start + size] for column in columns)))
        for start in range(0, length, size)
    )


def encoded_in_parts(
    items: list[Any], convert: Callable[[list[Any]], list[Any]] = list
) -> msgspec.Raw:
    """Encode a list in several calls, so that a worker thread never holds the GIL for long."""
    starts = range(0, len(items), _ITEMS_IN_A_CALL)
    parts = (convert(items[start : start + _ITEMS_IN_A_CALL]) for start in starts)
    return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(part)[1:-1] for part in parts))


class JsonWriter:
    def __init__(self) -> None:
        self._left_out: list[LongArray] = []
        left_out = self._left_out  # the encoder must not refer to self, or they would form a cycle

        def leave_out(array: Any) -> msgspec.Raw:
            if not isinstance(array, LongArray):
                raise NotImplementedError
            left_out.append(array)
            return msgspec.Raw(_GAP)

        self._encoder = msgspec.json.Encoder(enc_hook=leave_out)

    def outline(self, value: Any) -> bytes:
        """Return the value's JSON, with a gap for each LongArray."""
        return self._encoder.encode(value)

    def filled(self, outlines: bytes) -> Iterable[bytes]:
        """Fill the gaps of a text that holds, in order, all outlines since the last call."""
        if not self._left_out:
            return (outlines,)
        arrays = self._left_out.copy()
        self._left_out.clear()
        return self._pieces(outlines.split(_GAP), arrays)

    def _pieces(self, texts: list[bytes], arrays: list[LongArray]) -> Iterator[bytes]:
        for text, array in zip(texts[:-1], arrays, strict=True):
            yield text + b"["
            for index, part in enumerate(array.parts):
                yield from self.filled(b"," * bool(index) + self.outline(part)[1:-1])
            yield b"]"
        yield texts[-1]
