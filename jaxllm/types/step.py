"""The contract between the engine, which plans steps, and an executor, which runs them."""

from collections.abc import Callable, Collection, Container, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct, structs

from jaxllm.types.kv_transfer import TransferCapacity
from jaxllm.types.logprobs import PackedLogprobs
from jaxllm.types.lora import AdapterArrays
from jaxllm.types.offload import HostCopy, OffloadCapacity
from jaxllm.types.requests import AdapterRef, EngineRequest, Tile
from jaxllm.types.routed_experts import RoutesFormat, StepRoutes
from jaxllm.types.window import AttentionWindow

# As an input: the token last sampled in this slot, which the host may not have read yet.
LAST_SAMPLED = -1
# As an input: FIRST_FEATURE - n is row n of the tiles' features, counted through all their slots.
FIRST_FEATURE = -2
# As a sampled token: the logits held a NaN or an infinity.
NON_FINITE = -2
# As an adapter slot: the base model.
NO_ADAPTER = -1
# As a page: one that has left its group's attention window.
NO_PAGE = -1
# As a row of recurrent state: that of a sequence with no tokens yet.
NO_STATE = -1
# What can be woken apart, by vLLM's tags: weights with adapters, and the rest of the state.
WEIGHTS, KV_CACHE = "weights", "kv_cache"

# The tokens that may be sampled: token t is bit t % 8 of byte t // 8.
type Mask = bytes | bytearray


def mask_size(vocab_size: int) -> int:
    return -(-vocab_size // 8)


class TileCapacity(Struct, frozen=True, kw_only=True):
    """The size of the encoder cache, which holds the features of image tiles."""

    slots: int  # numbered from 0. A tile takes as many as its features need, anywhere.
    tokens: int  # the features in each slot
    per_step: int  # how many features one step may encode, unless they are of one tile
    # If a tile's tokens see each other, and so must share a step: the most that one has.
    whole: int = 0


class DraftCosts(Struct, frozen=True, kw_only=True):
    """What drafting adds to a step on a GPU. Times are in tokens, as in `StepCosts`."""

    one_pass: float  # of the head, as a fraction of a step with no draft tokens
    lone_token: float = 1.0  # a step of one token, as a fraction of the least for several
    per_token: float = 0.0  # for a draft token's logits and recurrent state, beyond its own 1
    per_context_token: float = 0.0  # to read a token's keys and values
    expert_share: float = 0.0  # of the weights, of which a step reads only those that it takes
    expert_chance: float = 1.0  # that a token takes a given expert


class Speculation(Struct, frozen=True):
    """The settings of speculative decoding."""

    max_draft_tokens: int  # for one sequence in one step
    # The shortest and the longest n-gram to look up, or None for a draft model or head.
    lookup: tuple[int, int] | None = None
    # For a draft head: the layers whose inputs it reads, where one past the last is the final norm.
    taps: tuple[int, ...] = ()
    costs: DraftCosts | None = None  # with them, the number of a head's draft tokens is chosen
    # Only for benchmarks: the chance that each draft token is accepted, whatever it is.
    forced: tuple[float, ...] | None = None


class StepCosts(Struct, frozen=True):
    """The sizes from which the scheduler estimates a step's time on a GPU."""

    buckets: tuple[int, ...]  # a step's tokens are padded to the next of these
    least_tokens: int  # however small a step is, it takes as long as computing so many


class Capacity(Struct, frozen=True, kw_only=True):
    """The sizes and features of an executor, which are all that the scheduler knows of it.

    Layers form groups by window. A page holds `page_size` tokens for the layers of any one group. A
    sequence's pages are listed in rows, end to end. A row has one page for each group.
    """

    num_pages: int
    page_size: int
    max_num_seqs: int  # slots are numbered from 0
    max_num_batched_tokens: int
    max_loras: int = 0  # adapter slots, numbered from 0
    windows: tuple[AttentionWindow | None, ...] = (None,)  # of each group, the full ones first
    tiles: TileCapacity | None = None
    max_model_len: int | None = None  # if the executor was to choose it
    stage_starts: tuple[int, ...] = (0,)  # the first layer of each stage of the pipeline
    speculation: Speculation | None = None
    packed_weights: bool = False  # whether small steps read a packed copy of the weights
    packed_tokens: int = 0  # the most tokens in such a step
    tail_pages: int = 0  # the last pages, which hold the packed weights until evicted
    quick_tokens: int = 0  # a step of up to so many takes the devices about as long as the host
    step_costs: StepCosts | None = None  # with them, a prompt may be cut at a bucket's edge
    # Rows of recurrent state, if the model has any. Running sequences hold one each, and the others
    # are the prefix cache's snapshots.
    state_rows: int = 0
    offload: OffloadCapacity | None = None  # the prefix cache's room in host memory
    transfer: TransferCapacity | None = None  # if prompts come from or go to other engines
    whole_prompts: bool = False  # none may be cut into chunks
    # Of attention data parallelism. Each has `num_pages` and `state_rows` of its own, and an equal
    # part of the slots and of a step's tokens.
    ranks: int = 1
    routes: RoutesFormat | None = None  # if steps return the experts that their tokens took

    @property
    def of_one_rank(self) -> "Capacity":
        slots, tokens = self.max_num_seqs // self.ranks, self.max_num_batched_tokens // self.ranks
        return structs.replace(self, max_num_seqs=slots, max_num_batched_tokens=tokens, ranks=1)

    @property
    def num_stages(self) -> int:
        return len(self.stage_starts)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.speculation.taps if self.speculation else ()

    @property
    def drafts_on_devices(self) -> bool:
        """Whether a draft head's tokens are made and accepted with no trip to the host."""
        return bool(self.taps)

    @property
    def feeds_back_on_devices(self) -> bool:
        """Whether a sampled token can be the next step's input without the host, as LAST_SAMPLED.

        It cannot in a pipeline, where it is sampled far from the embedding, nor if the host
        proposes draft tokens from it. A sequence then waits until the host has read its token.
        """
        return self.num_stages == 1 and (self.speculation is None or self.drafts_on_devices)

    def steps_in_flight(self, newest: "StepPlan") -> int:
        """Return how many steps may be dispatched but unread, given the newest plan.

        With feedback on the devices, one runs while the host reads the one before and plans the one
        after. If steps are quick, any delay of the host's would stall the devices, so a third is
        queued, except with a draft head, whose chunks allow for only one unread verdict.
        """
        if not self.feeds_back_on_devices:
            return self.num_stages
        if self.drafts_on_devices:
            return 2
        some = newest.chunks[: self.quick_tokens + 1]
        return 3 if 0 < sum(len(chunk.token_ids) for chunk in some) <= self.quick_tokens else 2

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the KV cache holds for every layer at once."""
        return self.num_pages // len(self.windows) * self.page_size

    @property
    def num_tokens_before_tail(self) -> int:
        """The number of tokens that the KV cache holds while the packed weights are in its tail."""
        return (self.num_pages - self.tail_pages) // len(self.windows) * self.page_size

    @property
    def num_offloaded_tokens(self) -> int:
        """The number of tokens that host memory holds for every layer at once."""
        return self.offload.pages.slots // len(self.windows) * self.page_size if self.offload else 0

    def pages_for(self, length: int) -> int:
        """Return the most pages that a sequence needs at once on its way to `length` tokens."""
        rows = -(-length // self.page_size)
        ahead = self.tiles.whole - 1 if self.tiles and self.tiles.whole else 0
        return sum(
            min(rows, window.most_pages(self.page_size, ahead)) if window else rows
            for window in self.windows
        )

    def rows_for(self, length: int) -> int:
        """Return `pages_for(length)` in whole rows of one page for each group."""
        return -(-self.pages_for(length) // len(self.windows))


class Admission(Struct):
    """The assignment of a slot to a sequence, for the first time or after a preemption."""

    slot: int
    request: EngineRequest
    output_token_ids: list[int]  # what it generated before it was preempted
    cached_pages: list[int]  # the rows that already hold its first tokens
    adapter_slot: int = NO_ADAPTER  # where its request's adapter is installed


class StateRows(NamedTuple):
    """The rows of recurrent state that a chunk uses. No other chunk uses one that it writes."""

    source: int  # has the state before its first token, or is NO_STATE
    target: int  # gets the state after its last
    # In order: after so many of its tokens, the state is also written to this row.
    snapshots: tuple[tuple[int, int], ...] = ()


class Chunk(Struct, gc=False):
    """Consecutive tokens of one sequence, to compute in this step. Its lists are read-only."""

    slot: int
    start: int  # the position of the first token
    token_ids: list[int]  # none, if it only draws the sample that an earlier step deferred
    pages: list[int]  # the rows that these tokens are written to
    samples: bool  # whether to sample a token after the last one
    # For prompt logprobs: the tokens that follow the first len(targets) of `token_ids`.
    targets: list[int] | None = None
    # How many of its last tokens are draft tokens. A token is sampled in the place of each too.
    num_draft_tokens: int = 0
    # The draft tokens of its sequence's last chunk, if the host has not read their verdict. It then
    # starts later by as many as were accepted, and `pages` has the rows for every such case.
    slack: int = 0


class Encoding(NamedTuple):
    """A tile to run the vision tower on, and the slots that its features fill, in order."""

    tile: Tile
    slots: list[int]


class StepPlan(Struct):
    """The work of one step. A slot has at most one chunk, and every admission has one."""

    admissions: list[Admission]
    chunks: list[Chunk]
    tiles: list[Encoding] = []  # to encode first
    constrained: list[int] = []  # the slots whose samples need grammar masks
    copy_is_gone: bool = False  # the packed weights are evicted, so every step reads plain ones
    states: dict[int, StateRows] | None = None  # by slot, if the model has recurrent state


class StepResult(Struct):
    """What a step produced, by slot."""

    token_ids: dict[int, int]  # for each chunk that samples, unless that was deferred
    logprobs: dict[int, PackedLogprobs]  # for those whose request asks
    prompt_logprobs: dict[int, list[PackedLogprobs]]  # for each chunk with targets
    # For a chunk with draft tokens, `token_ids` has the token sampled in the place of the first.
    # These follow it, one for each accepted draft token.
    accepted: dict[int, list[tuple[int, PackedLogprobs | None]]] = {}
    # From a pooler, for each chunk that samples: a float32 vector, or None if it is not finite.
    pooled: dict[int, bytes | None] | None = None
    routes: StepRoutes | None = None  # if `Capacity.routes`: for each chunk with tokens


# By slot, then by layer: the residual stream, float32 [the chunk's tokens, hidden], on its way into
# that layer and divided by the model's `residual_scale`. One more entry is the last layer's output.
type Residuals = dict[int, dict[int, Any]]


class BegunStep(Protocol):
    """A step whose forward pass has been dispatched, and whose sampler has not."""

    def is_running(self) -> bool:
        """Return whether the devices still have work to do."""

    def sample(self, masks: Mapping[int, Mask | None]) -> Callable[[], StepResult]:
        """Start the sampler, before any other step, and return as `dispatch` does.

        A mask takes the place of min_tokens, and None allows all. The sample of a constrained slot
        with no entry is deferred.
        """


class Executor(Protocol):
    """Runs steps in the order of their dispatch."""

    @property
    def capacity(self) -> Capacity: ...

    def dispatch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Start a step, after any draft model has run, and return a function that waits for it."""

    def begin(self, plan: StepPlan) -> BegunStep:
        """Start only the forward pass of a step that has constrained slots."""

    def observe(self, plan: StepPlan) -> tuple[StepResult, Residuals]:
        """Run a step to its end, and return its result and each layer's input, for `check`."""

    def start_copy(self, copy: HostCopy) -> Future[None]:
        """Start a transfer to or from host memory, which goes on beside later steps.

        Steps that are dispatched after it has ended see what it loaded.
        """

    def load_adapter(self, adapter: AdapterRef, slot: int | None) -> Future[None]:
        """In the background, bring an adapter into host memory and, if given, into a slot.

        Steps dispatched before the call still see what the slot held; no later step may use the
        slot until the load is done. A load that fails with a RequestError harms nothing but that
        slot's contents.
        """

    def offer_adapter(self, adapter: AdapterRef, arrays: AdapterArrays) -> None:
        """Make loads of this adapter read these arrays instead of files, until it is forgotten."""

    def trim_adapters(self, awaited: Container[AdapterRef]) -> None:
        """Bring host memory within its limit: the least recently used go first, `awaited` last."""

    def forget_adapter(self, adapter: AdapterRef) -> None:
        """Drop an adapter from host memory, even one that is still being read."""

    # The next three are called only while no step, copy or load into a slot is under way. If they
    # raise RequestError, the executor can still be used.

    def prepare_update(self, arrays: Mapping[str, Any] | Path) -> Callable[[], None]:
        """Check new weights, and return a function that puts them in and voids the KV cache."""

    def sleep(self, *, keep_weights: bool, host_bytes: int | None = None) -> None:
        """Free the devices' memory until `wake_up`, which voids the KV cache.

        It is refused if the weights need more host memory than is free, or than `host_bytes`.
        """

    def wake_up(self, tags: Collection[str]) -> None: ...

    def why_not_ready(self) -> str | None:
        """Return why steps cannot run after a sleep or an update, with the cure, or None."""

    def close(self) -> None:
        """Free the devices' memory."""


@runtime_checkable
class Fallible(Protocol):
    """An executor that can also fail between calls, as one with other hosts can."""

    def on_failure(self, callback: Callable[[Exception], object]) -> None:
        """Call back once, on any thread: at once if it has failed already."""
