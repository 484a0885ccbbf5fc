"""The logprobs of one position as a small bytes object, which the garbage collector never visits.

It holds the token's id, logprob and rank, then the likeliest tokens' ids, then their logprobs.
"""

import struct
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # and where it is used, or `jaxllm --help` would wait for it
    import numpy as np

type PackedLogprobs = bytes

_CHOSEN_BYTES, _TOP_BYTES = struct.calcsize("=idi"), struct.calcsize("=id")


@cache
def _layout(size: int) -> struct.Struct:
    top = (size - _CHOSEN_BYTES) // _TOP_BYTES
    return struct.Struct(f"=idi{top}i{top}d")


@cache
def _record(size: int) -> "np.dtype":
    import numpy as np

    top = (size - _CHOSEN_BYTES) // _TOP_BYTES
    chosen = [("token_id", "i4"), ("logprob", "f8"), ("rank", "i4")]
    return np.dtype([*chosen, ("top_ids", "i4", (top,)), ("top_logprobs", "f8", (top,))])


def pack(
    token_id: int, logprob: float, rank: int, top_ids: list[int], top_logprobs: list[float]
) -> PackedLogprobs:
    layout = _layout(_CHOSEN_BYTES + _TOP_BYTES * len(top_ids))
    return layout.pack(token_id, logprob, rank, *top_ids, *top_logprobs)


def unpack(row: PackedLogprobs) -> tuple[int, float, int, tuple[Any, ...], tuple[Any, ...]]:
    values = _layout(len(row)).unpack(row)
    middle = (len(values) + 3) // 2
    return values[0], values[1], values[2], values[3:middle], values[middle:]


def pack_columns(*columns: "np.ndarray") -> list[PackedLogprobs]:
    """Pack many positions at once. The arguments are those of `pack`, with a leading axis."""
    import numpy as np

    size = _CHOSEN_BYTES + _TOP_BYTES * columns[-1].shape[1]
    rows = np.empty(len(columns[0]), _record(size))
    for name, column in zip(rows.dtype.names or (), columns, strict=True):
        rows[name] = column
    return rows.view(f"V{size}").tolist()


def are_finite(rows: list[PackedLogprobs]) -> bool:
    """Return whether every chosen token's logprob is finite. The rows must be of one size."""
    import numpy as np

    return bool(np.isfinite(np.frombuffer(b"".join(rows), _record(len(rows[0])))["logprob"]).all())
