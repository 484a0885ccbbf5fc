"""One block of paged prefill attention on Hopper, in three warpgroups.

One copies pages into a ring of tiles with the tensor memory accelerator. The other two multiply,
and take turns on the tensor cores, so that one's softmax runs beside the other's products.

A block that straddles sequences takes them in turn. Masks hide each from the rows of the others,
whose running softmax then stays as it is. So a block's result is stored once, and whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.attention.mosaic.blocks import Blocks, Sight
from pallas_kernels.mosaic import (
    COPIER_REGISTERS,
    MULTIPLIER_REGISTERS,
    MULTIPLIERS,
    ROWS,
    Ref,
    shared_tiles,
    wait_if,
)

type Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum, sum and weighted values

_BY_ROW = plgpu.Layout.WGMMA.reduce(1)


class Inputs(NamedTuple):
    queries: Ref  # [tokens, heads, dim]
    cache: Ref  # [pages, kv_heads, 2, page_size, dim]
    page_table: Ref
    skipped: Ref  # [1]: how many first tokens are left to the Triton kernels
    run_ends: Ref
    tokens: Sight[Ref]
    rows: Sight[Ref]
    scale: Ref | None  # [1], unless it is a constant
    sinks: Ref | None  # [blocks of heads, ROWS], for exp2


class Ring(NamedTuple):
    """Tiles of keys, or of values, with two barriers for each."""

    tiles: Ref  # [stages, keys, dim]
    filled: Ref
    used: Ref


class Shared(NamedTuple):
    queries: Ref  # [MULTIPLIERS, ROWS, dim], and in the end the result
    has_queries: Ref
    turn: Ref
    keys: Ring
    values: Ring


def shared_types(blocks: Blocks, page_size: int, dim: int, dtype: DTypeLike) -> Shared:
    ring = Ring(
        shared_tiles((blocks.stages, blocks.keys, dim), dtype),
        plgpu.Barrier(num_arrivals=pl.cdiv(blocks.keys, page_size), num_barriers=blocks.stages),
        plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=blocks.stages),
    )
    has_queries = plgpu.Barrier(num_arrivals=blocks.heads, num_barriers=MULTIPLIERS)
    turn = plgpu.Barrier(num_barriers=MULTIPLIERS)
    return Shared(shared_tiles((MULTIPLIERS, ROWS, dim), dtype), has_queries, turn, ring, ring)


class Run(NamedTuple):
    """The tokens of one sequence in a block."""

    slot: jax.Array
    first: jax.Array  # key that any of them sees
    last: jax.Array
    common_first: jax.Array  # key that every row of the block sees
    common_last: jax.Array


@dataclass(frozen=True)
class Program:
    blocks: Blocks
    scale: float | jax.Array  # for exp2
    inputs: Inputs
    out: Ref
    shared: Shared
    block: jax.Array
    first_head: jax.Array

    def run(self, warpgroup: jax.Array) -> None:
        @pl.when((self.block + 1) * self.blocks.tokens > self.inputs.skipped[0])
        def unless_all_are_skipped() -> None:
            pl.when(warpgroup == MULTIPLIERS)(self._copy)
            pl.when(warpgroup < MULTIPLIERS)(lambda: self._multiply(warpgroup))

    def _each_tile[T](
        self, visit: Callable[[Run, jax.Array, jax.Array, T], T], state: T
    ) -> tuple[jax.Array, T]:
        """Calls `visit(run, first key, tiles before, state)`. Returns the count and the state."""
        tokens, keys = self.inputs.tokens, self.blocks.keys
        end = (self.block + 1) * self.blocks.tokens

        def add_run(carry: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            start, count, state = carry
            stop = self.inputs.run_ends[start]
            is_alone = stop - start == self.blocks.tokens
            run = Run(
                *(tokens.slots[start], tokens.firsts[start], tokens.lasts[stop - 1]),
                *(tokens.firsts[stop - 1], jnp.where(is_alone, tokens.lasts[start], -1)),
            )
            skipped = lax.div(run.first, keys)
            tiles = lax.div(run.last + keys, keys) - skipped

            def add_tile(tile: jax.Array, state: T) -> T:
                return visit(run, (skipped + tile) * keys, count + tile, state)

            return stop, count + tiles, lax.fori_loop(0, tiles, add_tile, state)

        start = jnp.maximum(end - self.blocks.tokens, self.inputs.skipped[0])
        carry = start, jnp.zeros_like(start), state
        return lax.while_loop(lambda carry: carry[0] < end, add_run, carry)[1:]

    def _copy(self) -> None:
        plgpu.set_max_registers(COPIER_REGISTERS, action="decrease")
        cache, stages = self.inputs.cache, self.blocks.stages
        _, kv_heads, _, page_size, _ = cache.shape
        kv_head = lax.div(self.first_head, self.inputs.queries.shape[1] // kv_heads)
        piece, rings = min(page_size, self.blocks.keys), (self.shared.keys, self.shared.values)

        def copy_tile(run: Run, key: jax.Array, count: jax.Array, _: None) -> None:
            stage, rows = lax.rem(count, stages), range(0, self.blocks.keys, piece)
            # Other entries of the table may name any page. What stands in for those is masked.
            seen = [lax.div(jnp.clip(key + row, run.first, run.last), page_size) for row in rows]
            pages = [self.inputs.page_table[run.slot, index] for index in seen]
            offset = 0 if piece == page_size else pl.multiple_of(lax.rem(key, page_size), piece)
            for half, ring in enumerate(rings):
                wait_if(count >= stages, ring.used.at[stage])
                for row, page in zip(rows, pages, strict=True):
                    plgpu.copy_gmem_to_smem(
                        cache.at[page, kv_head, half, pl.ds(offset, piece)],
                        ring.tiles.at[stage, pl.ds(row, piece)],
                        ring.filled.at[stage],
                    )

        count, _ = self._each_tile(copy_tile, None)
        for ring in rings:  # no barrier may end with a phase that nobody has waited for
            for stage in range(stages):
                wait_if(count > stage, ring.used.at[stage])

    def _multiply(self, me: jax.Array) -> None:
        plgpu.set_max_registers(MULTIPLIER_REGISTERS, action="increase")
        shared, index = self.shared, self.block * MULTIPLIERS + me
        for in_batch, in_block in self._heads_of(self.inputs.queries, me):
            plgpu.copy_gmem_to_smem(in_batch, in_block, shared.has_queries.at[me])
        rows = Sight(
            *(
                plgpu.load(ref.at[index], layout=_BY_ROW, optimized=False)
                for ref in self.inputs.rows
            )
        )
        sinks = self._sinks()
        plgpu.barrier_wait(shared.has_queries.at[me])

        def pass_turn() -> None:
            plgpu.barrier_arrive(shared.turn.at[1 - me])

        def add_tile(run: Run, key: jax.Array, count: jax.Array, softmax: Softmax) -> Softmax:
            stage = lax.rem(count, self.blocks.stages)
            plgpu.barrier_wait(shared.keys.filled.at[stage])
            scores = _score(shared.queries.at[me], shared.keys.tiles.at[stage], pass_turn)
            plgpu.barrier_arrive(shared.keys.used.at[stage])

            is_common = (key >= run.common_first) & (key + self.blocks.keys - 1 <= run.common_last)
            scores = lax.cond(is_common, lambda x: x, lambda x: _mask(x, rows, run, key), scores)
            weights, (peak, total, values) = _weigh(scores, self.scale, softmax)
            # Or the compiler may move the softmax into this warpgroup's turn.
            weights, total, values = lax.optimization_barrier(
                (weights.astype(shared.values.tiles.dtype), total, values)
            )

            plgpu.barrier_wait(shared.values.filled.at[stage])
            plgpu.barrier_wait(shared.turn.at[me])
            values = add_product(values, weights, shared.values.tiles.at[stage])
            plgpu.barrier_arrive(shared.values.used.at[stage])
            return peak, total, values

        wait_if(me == 1, shared.turn.at[me])
        _, (peak, total, values) = self._each_tile(add_tile, _empty_softmax(self.out.shape[-1]))
        pl.when(me == 0)(pass_turn)

        if sinks is not None:  # if this overflows, the result is rightly zero
            total += jnp.exp2(sinks - peak)
        values *= _by_column(1 / jnp.where(total == 0, 1, total), values)
        shared.queries[me] = values.astype(self.out.dtype)
        plgpu.commit_smem()
        for in_batch, in_block in self._heads_of(self.out, me):
            plgpu.copy_smem_to_gmem(in_block, in_batch)
        plgpu.wait_smem_to_gmem(0)

    def _sinks(self) -> jax.Array | None:
        """Loads the sink of each of a warpgroup's rows, [ROWS]."""
        if self.inputs.sinks is None:
            return None
        own = self.inputs.sinks.at[lax.div(self.first_head, self.blocks.heads)]
        return plgpu.load(own, layout=_BY_ROW, optimized=False)

    def _heads_of(self, array: Ref, me: jax.Array) -> list[tuple[Ref, Ref]]:
        """Returns a warpgroup's rows for each head: in `array` [tokens, heads, dim], and shared."""
        count = self.blocks.tokens_each
        tokens = pl.ds((self.block * MULTIPLIERS + me) * count, count)
        return [
            (
                array.at[tokens, self.first_head + head],
                self.shared.queries.at[me, pl.ds(head * count, count)],
            )
            for head in range(self.blocks.heads)
        ]


def _by_column(each_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(each_row, like.shape, [0])


def _empty_softmax(dim: int) -> Softmax:
    # A finite peak, so that a row which sees nothing in a tile does not become NaN.
    peak, total = (plgpu.layout_cast(jnp.full(ROWS, x, jnp.float32), _BY_ROW) for x in (-1e30, 0))
    return peak, total, plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), plgpu.Layout.WGMMA)


def _score(queries: Ref, keys: Ref, on_started: Callable[[], None]) -> jax.Array:
    def multiply(scores: Ref) -> jax.Array:
        plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
        on_started()
        return scores[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, keys.shape[0]), jnp.float32))


def _mask(scores: jax.Array, rows: Sight[jax.Array], run: Run, key: jax.Array) -> jax.Array:
    columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
    first, last = rows.firsts - key, jnp.where(rows.slots == run.slot, rows.lasts - key, -1)
    visible = (columns >= _by_column(first, scores)) & (columns <= _by_column(last, scores))
    return jnp.where(visible, scores, -jnp.inf)


def _weigh(
    scores: jax.Array, scale: float | jax.Array, softmax: Softmax
) -> tuple[jax.Array, Softmax]:
    """Returns the weights of a tile's values, and the softmax that lacks only their sum."""
    peak, total, values = softmax
    new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - _by_column(new_peak, scores))
    decay = jnp.exp2(peak - new_peak)
    total = total * decay + weights.sum(axis=1)
    return weights, (new_peak, total, values * _by_column(decay, values))


def add_product(values: jax.Array, weights: jax.Array, tile: Ref) -> jax.Array:
    """Returns values [ROWS, dim] + weights [ROWS, keys] @ tile [keys, dim]."""
    return pl.run_state(lambda sums: plgpu.wgmma(sums, weights, tile))(plgpu.ACC.init(values))
