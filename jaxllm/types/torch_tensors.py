"""Reads a trainer's torch tensors through DLPack. Whoever has one has imported torch."""

import sys
from typing import TYPE_CHECKING, Any

from jaxllm.types.errors import JaxllmError

if TYPE_CHECKING:  # and where it is used, or `jaxllm --help` would wait for it
    import numpy as np


def is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def checked_dtype(name: str, tensor: Any, error: type[JaxllmError]) -> "np.dtype":
    """Return a tensor's type in NumPy, or raise if its values cannot be read."""
    import ml_dtypes
    import numpy as np

    if hasattr(tensor, "full_tensor"):
        raise error(f"{name!r} is a DTensor. Pass its full_tensor().")
    if tensor.is_meta:
        raise error(f"{name!r} is on the meta device, so it has no values. Load it first.")
    if tensor.layout != sys.modules["torch"].strided:
        raise error(f"{name!r} is sparse. Pass its to_dense().")
    kind = str(tensor.dtype).removeprefix("torch.")
    try:
        return np.dtype(getattr(ml_dtypes, kind, kind))
    except TypeError:
        raise error(f"{name!r} has the type {kind}, which cannot be read. Pass floats.") from None


def to_numpy(tensor: Any, dtype: "np.dtype") -> "np.ndarray":
    """Return a tensor's values on the host, in its own memory if it is there and contiguous."""
    import numpy as np

    # As bytes, since NumPy's DLPack knows neither bfloat16 nor FP8.
    flat = tensor.detach().contiguous().cpu().reshape(-1).as_strided([tensor.numel()], [1])
    return np.from_dlpack(flat.view(sys.modules["torch"].uint8)).view(dtype).reshape(tensor.shape)
