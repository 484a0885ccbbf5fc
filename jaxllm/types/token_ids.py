"""A long list of token ids, in a form that is cheap to hold, copy, hash and send."""

from array import array
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, overload

from msgspec import Struct

if TYPE_CHECKING:
    import numpy as np

ID_BYTES = 4


class TokenIds(Struct, frozen=True, array_like=True, gc=False):
    """Token ids as int32 bytes. It reads like a list or a NumPy array, and a slice is a list."""

    data: bytes

    @classmethod
    def of(cls, token_ids: Iterable[int]) -> Self:
        return cls(array("i", token_ids).tobytes())

    def __eq__(self, other: object) -> bool:
        return self.data == other.data if isinstance(other, TokenIds) else self[:] == other

    def __hash__(self) -> int:
        return hash(self.data)

    def __len__(self) -> int:
        return len(self.data) // ID_BYTES

    def __iter__(self) -> Iterator[int]:
        return iter(memoryview(self.data).cast("i"))

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        view = memoryview(self.data).cast("i")
        return view[index].tolist() if isinstance(index, slice) else view[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "np.ndarray":
        import numpy as np  # not sooner, or `jaxllm --help` would wait for it

        return np.array(np.frombuffer(self.data, np.int32), dtype, copy=copy)
