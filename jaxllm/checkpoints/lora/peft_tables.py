"""Compares the whole embedding and head that PEFT saves beside an adapter with the model's own."""

from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from jaxllm.checkpoints.lora.peft_config import MERGE_IT
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.config.names import Names
from jaxllm.types.errors import ConfigError
from jaxllm.types.requests import AdapterRef
from jaxllm.types.tensor import Tensor

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# Casts may hold the GIL, which the engine's loop needs every few milliseconds.
BLOCK_ELEMENTS = 1 << 17

# An adapter is read again each time it returns to host memory, but its tables, which are many
# times its size, are compared only once.
_compared: WeakKeyDictionary[Checkpoint, set[AdapterRef]] = WeakKeyDictionary()


def require_same_tables(
    adapter: AdapterRef,
    tables: list[tuple[str, Tensor]],
    base: Checkpoint | None,
    names: Names,
    *,
    updated: bool,
) -> None:
    """Refuse an adapter whose saved embedding or head differs from the model's.

    Dummy weights have no `base`. If `updated`, the model's tables are no longer those in it.
    """
    if not tables or (base is not None and adapter in _compared.setdefault(base, set())):
        return
    if updated:
        raise ConfigError(
            f"it comes with a whole {tables[0][0]}.weight, which cannot be compared with the "
            "one from update_weights. Leave it out (save_embedding_layers=False in PEFT)."
        )
    if base is not None:
        _compare_tables(tables, base, names)
        _compared[base].add(adapter)


def _compare_tables(tables: list[tuple[str, Tensor]], base: Checkpoint, names: Names) -> None:
    for module, table in tables:
        if not _is_copy(table, _base_table(base, module, names)):
            raise ConfigError(
                f"it comes with a whole {module}.weight that differs from the model's, and an "
                "adapter cannot replace that. Check that this is the model it was trained on. "
                f"If the table was trained too: {MERGE_IT}"
            )


def _base_table(base: Checkpoint, module: str, names: Names) -> Tensor:
    twin = HEAD if module == EMBEDDING else EMBEDDING  # a tied model may store only one
    keys = (*names.spelled(f"{module}.weight"), *names.spelled(f"{twin}.weight"))
    return next(base.tensors[key] for key in keys if key in base.tensors)


def is_tied(base: Checkpoint, names: Names) -> bool:
    head, embedding = _base_table(base, HEAD, names), _base_table(base, EMBEDDING, names)
    return head is embedding or _is_copy(head, embedding)


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """Whether `copy` equals `original`, even after a round trip through a 16-bit type."""
    rows = max(1, BLOCK_ELEMENTS // original.shape[1])
    detours = [original.dtype, np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)]
    for start in range(0, original.shape[0], rows):
        index = (slice(start, start + rows),)
        saved, block = bits(copy.read(index)), original.read(index)
        with np.errstate(over="ignore"):
            detours = [
                detour
                for detour in detours
                if np.array_equal(saved, bits(block.astype(detour).astype(copy.dtype)))
            ]
        if not detours:
            return False
    return True


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"uint{8 * array.dtype.itemsize}")
