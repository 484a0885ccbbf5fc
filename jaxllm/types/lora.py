"""How users name a LoRA adapter."""

import json
import os
import reprlib
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from jaxllm.types import checks, torch_tensors
from jaxllm.types.arrays import NamedArrays, by_name
from jaxllm.types.errors import RequestError
from jaxllm.types.neutral import LORA_REQUEST, takes_neutral

if TYPE_CHECKING:
    import numpy as np

MAX_NAME_LENGTH = 256
MAX_SOURCE_LENGTH = 4096


@dataclass(frozen=True, eq=False)
class AdapterArrays:
    """An adapter's tensors and config in memory, in place of its two files."""

    tensors: dict[str, "np.ndarray"]
    config: dict[str, Any]


@takes_neutral(LORA_REQUEST)
@dataclass(frozen=True)
class LoRARequest:
    """An adapter to generate with, as in vLLM. It is loaded when it is first used."""

    lora_name: str
    lora_int_id: int  # at least 1
    lora_path: str  # a folder or a hub id
    base_model_name: str | None = None  # only a label
    load_inplace: bool = field(default=False, kw_only=True)  # read the files again in every call
    _arrays: AdapterArrays | None = field(default=None, kw_only=True, repr=False, compare=False)

    @classmethod
    def from_arrays(
        cls,
        lora_name: str,
        lora_int_id: int,
        arrays: NamedArrays,
        *,
        r: int,
        lora_alpha: float,
        **config: Any,
    ) -> Self:
        """Make an adapter from arrays under PEFT's names, which are copied to the host at once.

        The keyword arguments are those of PEFT's `LoraConfig`.
        """
        tensors = {name: _copy(name, array) for name, array in by_name(arrays).items()}
        settings = config | {"r": r, "lora_alpha": lora_alpha}
        given = AdapterArrays(tensors, json.loads(json.dumps(settings, default=_as_json)))
        # As with another folder, other arrays make another adapter.
        return cls(lora_name, lora_int_id, f"<arrays {uuid.uuid4().hex}>", _arrays=given)

    def __post_init__(self) -> None:
        checked = {
            "lora_name": checked_name("lora_name", self.lora_name),
            "lora_int_id": checks.integer("lora_int_id", self.lora_int_id, 1),
            "lora_path": checked_source("lora_path", self.lora_path),
            "load_inplace": checks.switch("load_inplace", self.load_inplace),
        }
        if self.base_model_name is not None:
            checks.text("base_model_name", self.base_model_name)
        vars(self).update(checked)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


def _copy(name: str, array: Any) -> "np.ndarray":
    import numpy as np  # here, so that the command line starts without it

    if torch_tensors.is_tensor(array):
        dtype = torch_tensors.checked_dtype(name, array, RequestError)
        array = torch_tensors.to_numpy(array, dtype)
    if not hasattr(array, "__array__"):
        raise RequestError(f"{name!r} is a {type(array).__name__}, not a jax.Array or NumPy array.")
    try:
        return np.asarray(array).copy()
    except (TypeError, RuntimeError) as error:  # such as a tracer, or an array that was donated
        raise RequestError(f"{name!r} cannot be copied to the host: {error}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise RequestError(
        f"The adapter's config holds {reprlib.repr(value)}. Pass only what adapter_config.json "
        "could hold: numbers, text, lists and dicts."
    )


def checked_name(what: str, name: Any) -> str:
    return _bounded_text(what, name, MAX_NAME_LENGTH)


def checked_source(what: str, source: Any) -> str:
    """Validate an adapter's folder or hub id, and return it as a string."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    return _bounded_text(what, source, MAX_SOURCE_LENGTH)


def _bounded_text(what: str, value: Any, limit: int) -> str:
    text = checks.text(what, value)
    if len(text) > limit:
        raise RequestError(f"{what} may have at most {limit} characters; got {len(text)}.")
    if not text.strip() or "\0" in text:
        raise RequestError(
            f"{what} must not be blank or hold a NUL character; got {reprlib.repr(text)}."
        )
    return text
