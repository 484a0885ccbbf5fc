"""Batch metadata: a structured array for each program, sent in one transfer as 32-bit words."""

from functools import cache

import jax
import numpy as np

from jaxllm.config.model import ModelConfig
from jaxllm.types.step import NO_ADAPTER
from pallas_kernels.delta_rule import schedule


def token(model: ModelConfig, groups: int) -> np.dtype:
    """Return the dtype of one token's metadata, for a model with `groups` groups of layers."""
    vision = model.vision
    return np.dtype(
        [
            ("token_id", np.int32),  # or LAST_SAMPLED, or a feature
            ("slot", np.int32),
            ("position", np.int32),
            ("slot_mapping", np.int32, (groups,)),  # page * page_size + offset, in each group
            ("adapter", np.int32),  # its slot, or NO_ADAPTER
            *[("recurrence", np.int32, (schedule.COLUMNS,))] * bool(model.recurrent_layers),
            *[("rope", np.int32, (3,))] * bool(vision and model.rope_axes),  # time, row and column
            *[("horizon", np.int32)] * bool(vision and vision.bidirectional),  # the last it sees
            *[("token_type", np.int32)] * model.is_encoder,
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
        ("depth", np.int32),  # with a draft head: how many draft tokens it follows
        ("is_tentative", np.int32),  # its chunk has such tokens, so it counts only once accepted
        ("adapter", np.int32),
    ]
)
MASK = np.dtype([("index", np.int32), ("slot", np.int32)])
FINISH = np.dtype([("index", np.int32), ("position", np.int32), ("adapter", np.int32)])
SCORE = np.dtype([("index", np.int32), ("token_id", np.int32), ("adapter", np.int32)])

_PADDING = {
    "slot": -1,
    "position": -1,
    "slot_mapping": -1,
    "adapter": NO_ADAPTER,
    "repetition_penalty": 1,
}


def padding(dtype: np.dtype, count: int) -> np.ndarray:
    """Return `count` padding entries, for which a program writes nothing."""
    return _padding_entry(dtype).repeat(count)


@cache
def _padding_entry(dtype: np.dtype) -> np.ndarray:
    return np.array([tuple(_PADDING.get(name, 0) for name in dtype.names or ())], dtype)


def in_blocks(entries: np.ndarray, size: int) -> np.ndarray:
    """Pad the entries and reshape them to [blocks, size]."""
    return np.concatenate([entries, padding(entries.dtype, -len(entries) % size)]).reshape(-1, size)


def pack(entries: np.ndarray) -> np.ndarray:
    """View the entries as int32 [entries, words]."""
    return entries.view(np.int32).reshape(len(entries), -1)


def unpack(words: jax.Array, dtype: np.dtype) -> dict[str, jax.Array]:
    """Split packed words on the device into an array [entries, *shape] for each field."""
    fields = {}
    for name, (kind, offset, *_) in (dtype.fields or {}).items():
        first, count = offset // 4, kind.itemsize // 4
        columns = words[:, first : first + count] if kind.shape else words[:, first]
        fields[name] = jax.lax.bitcast_convert_type(columns, kind.base)
    return fields
