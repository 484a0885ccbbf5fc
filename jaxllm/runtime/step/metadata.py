"""What the host tells a program: an array of records, sent in one transfer as 32-bit words."""

from functools import cache

import jax
import numpy as np

from jaxllm.types.step import NO_ADAPTER


@cache
def token(groups: int) -> np.dtype:
    return np.dtype(
        [
            ("token_id", np.int32),  # or LAST_SAMPLED, or a feature
            ("slot", np.int32),
            ("position", np.int32),
            (
                "slot_mapping",
                np.int32,
                (groups,),
            ),  # page * page_size + offset, in each group of layers
            ("adapter", np.int32),  # its slot, or NO_ADAPTER
        ]
    )


SAMPLE = np.dtype(
    [
        ("index", np.int32),  # of the token in the step
        ("slot", np.int32),
        ("temperature", np.float32),
        ("min_p", np.float32),
        ("top_p", np.float32),
        ("top_k", np.int32),
        ("key_low", np.uint32),
        ("key_high", np.uint32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
        ("has_bias", np.int32),
        ("bans_stops", np.int32),
        ("is_masked", np.int32),
        ("adapter", np.int32),
    ]
)
GUIDE = np.dtype([("index", np.int32), ("slot", np.int32)])
FINISH = np.dtype([("index", np.int32), ("position", np.int32), ("adapter", np.int32)])
SCORE = np.dtype([("index", np.int32), ("token_id", np.int32), ("adapter", np.int32)])

_PADDING = {
    "slot": -1,
    "position": -1,
    "slot_mapping": -1,
    "adapter": NO_ADAPTER,
    "repetition_penalty": 1,
}


def padding(record: np.dtype, count: int) -> np.ndarray:
    """Records that write nothing."""
    return np.array([tuple(_PADDING.get(name, 0) for name in record.names or ())], record).repeat(
        count
    )


def in_blocks(records: np.ndarray, size: int) -> np.ndarray:
    """[blocks, size], padded."""
    return np.concatenate([records, padding(records.dtype, -len(records) % size)]).reshape(-1, size)


def pack(records: np.ndarray) -> np.ndarray:
    """Returns int32 [records, fields]."""
    return records.view(np.int32).reshape(len(records), -1)


def unpack(words: jax.Array, record: np.dtype) -> dict[str, jax.Array]:
    """On the device: each field as an array [records, *its shape]."""
    fields = {}
    for name, (kind, offset, *_) in (record.fields or {}).items():
        first, count = offset // 4, kind.itemsize // 4
        columns = words[:, first : first + count] if kind.shape else words[:, first]
        fields[name] = jax.lax.bitcast_convert_type(columns, kind.base)
    return fields
