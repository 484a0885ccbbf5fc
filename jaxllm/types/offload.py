"""What the engine and an executor tell each other about the prefix cache's part in host memory."""

from msgspec import Struct

# A page, or a row of recurrent state, and the slot in host memory that it is copied to or from.
type Move = tuple[int, int]


class HostPool(Struct, frozen=True, kw_only=True):
    """The host memory for pages, or for snapshots of recurrent state."""

    slots: int  # numbered from 0
    slot_bytes: int  # of all devices together
    block: int  # so many cross the bus together, by way of a buffer on each device
    buffers: int  # how many blocks can be on their way


class OffloadCapacity(Struct, frozen=True):
    pages: HostPool
    states: HostPool | None = None

    @property
    def num_bytes(self) -> int:
        return sum(pool.slots * pool.slot_bytes for pool in (self.pages, self.states) if pool)


class Moves(Struct):
    stores: list[Move] = []
    loads: list[Move] = []


class HostCopy(Struct, eq=False):
    """One transfer between the devices and host memory. No other uses its slots until it ends.

    One with no loads reads its pages before any later step or copy can write them. One with loads
    has its pages to itself until it ends, and its stores are what those pages hold at first.
    """

    pages: Moves
    states: Moves
    copy_is_gone: bool = False  # as in `StepPlan`: its loads may write to the cache's tail

    @property
    def has_loads(self) -> bool:
        return bool(self.pages.loads or self.states.loads)


class TransferTotals(Struct, frozen=True):
    """The transfers in one direction that have ended."""

    num_bytes: int = 0
    seconds: float = 0.0  # each from its start to its end, so they may overlap
    by_size: dict[float, int] = {}  # under the first of SIZE_BUCKETS that holds their bytes


class OffloadStats(Struct, frozen=True, kw_only=True):
    loads: TransferTotals
    stores: TransferTotals
    num_bytes: int
    cached_bytes: int


SIZE_BUCKETS = (1e6, 5e6, 10e6, 20e6, 40e6, 60e6, 80e6, 100e6, 150e6, 200e6, float("inf"))  # vLLM's
