"""Commands go to an engine's loop, and events come back. Each kind arrives in the order sent."""

from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from jaxllm.types.requests import AdapterRef, EngineOutput, EngineRequest, EngineStats, Tile
from jaxllm.types.vocabulary import Vocabulary


class _Message(Struct, tag=True, array_like=True):
    pass


class Submit(_Message):
    """Adds requests to the engine's queue."""

    requests: list[EngineRequest]
    # By the id of one of those: the ids and sample indexes of its other samples, which follow it.
    samples: dict[int, list[tuple[int, int]]] = {}

    @classmethod
    def packed(cls, requests: Iterable[EngineRequest]) -> Self:
        """Build the message with one copy of each prompt and of each tile's pixels."""
        firsts: list[EngineRequest] = []
        samples: dict[int, list[tuple[int, int]]] = {}
        for request in requests:
            sample = request.id, request.sampler.sample_index
            if firsts and sample[1] and request == firsts[-1].child_request(*sample):
                samples.setdefault(firsts[-1].id, []).append(sample)
            else:
                firsts.append(request)
        seen: set[bytes] = set()

        def once(tile: Tile) -> Tile:
            is_known = tile.key in seen
            seen.add(tile.key)
            return replace(tile, pixels=b"") if is_known else tile

        return cls([_with_tiles(first, once) for first in firsts], samples)

    def unpacked(self) -> list[EngineRequest]:
        """Return the requests that `packed` was given."""
        pixels: dict[bytes, bytes] = {}

        def restored(tile: Tile) -> Tile:
            return replace(tile, pixels=pixels.setdefault(tile.key, tile.pixels))

        requests = []
        for request in self.requests:
            requests.append(first := _with_tiles(request, restored))
            requests += starmap(first.child_request, self.samples.get(first.id, ()))
        return requests


def _with_tiles(request: EngineRequest, change: Callable[[Tile], Tile]) -> EngineRequest:
    return replace(request, tiles=[*map(change, request.tiles)]) if request.tiles else request


class UseVocabulary(_Message):
    """Gives the engine the tokenizer for grammars, before any request with a constraint."""

    vocabulary: Vocabulary


class ReportKVEvents(_Message):
    """Asks for `KVEvents`, before any request. The engine's ranks count from `first_rank`."""

    first_rank: int


class Abort(_Message):
    request_ids: list[int]


class ResetPrefixCache(_Message):
    call_id: int


class GetStats(_Message):
    call_id: int


class Profile(_Message):
    """Start a profile for `folder`, or with None end it. The reply is None, or what went wrong."""

    call_id: int
    folder: str | None


class LoadAdapter(_Message):
    """Read and check an adapter in the background. The reply is None, or what is wrong with it."""

    call_id: int
    adapter: AdapterRef
    arrays: Any = None  # AdapterArrays in place of its files, within one process


class UnloadAdapter(_Message):
    """Frees an adapter's slot and host copy, once the requests already submitted have finished."""

    adapter: AdapterRef


class Change(_Message):
    """A change of weights or memory, made after all earlier requests and before all later ones.

    The reply is None, or what went wrong.
    """

    call_id: int


class UpdateWeights(Change):
    arrays: dict[str, Any]  # within one process. The engine empties it.


class UpdateWeightsFrom(Change):
    folder: str  # of safetensors files


class Sleep(Change):
    keep_weights: bool
    host_bytes: int | None = None  # this replica's share of the host's free memory


class WakeUp(Change):
    tags: list[str]


class Pause(Change):
    """No step runs until `Resume`, and later changes wait for no request.

    Unless it is to `wait` for them, running sequences are preempted.
    """

    wait: bool
    clear_cache: bool


class Resume(Change):
    pass


class Stop(_Message):
    pass


class Outputs(_Message):
    outputs: list[EngineOutput]


class KVEvents(_Message):
    rank: int
    batch: bytes  # as it is published


class Reply(_Message):
    call_id: int
    value: bool | str | EngineStats | None


class Died(_Message):
    """The last event of an engine that was not told to stop."""

    message: str


type Command = (
    Submit
    | UseVocabulary
    | ReportKVEvents
    | Abort
    | ResetPrefixCache
    | GetStats
    | Profile
    | LoadAdapter
    | UnloadAdapter
    | UpdateWeights
    | UpdateWeightsFrom
    | Sleep
    | WakeUp
    | Pause
    | Resume
    | Stop
)
type Event = Outputs | KVEvents | Reply | Died
