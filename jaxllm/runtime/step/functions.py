"""The step, as pure functions of the model, the state on the devices, and the batch metadata.

`forward` runs the model's body on any batch and leaves its output on the device. `sample` and
`score` pick rows of that for the output head. So the programs for tokens and for rows add up, and
do not multiply. Each returns the new state and then its result.

No later token depends on the last layer's MLP. So a large step leaves that to `finish`, which takes
only the rows that the head will pick.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.layers.adapters import LoraPool, bind
from jaxllm.layers.groups import Group, count_arrays, windows_of
from jaxllm.layers.kv_cache import Caches, Paging, abstract_cache
from jaxllm.layers.recurrent import Memories, abstract_memories
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.step import logprobs, metadata, page_tables, penalties, routed_experts
from jaxllm.runtime.step.logprobs import Logprobs
from jaxllm.runtime.step.penalties import Penalties
from jaxllm.runtime.step.processed import processed_logits
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.types.routed_experts import RoutesFormat
from jaxllm.types.step import FIRST_FEATURE, LAST_SAMPLED, NON_FINITE, Capacity, mask_size
from pallas_kernels import sampling
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.delta_rule import Memory
from pallas_kernels.page_table import record_pages
from pallas_kernels.target import Gpu


class State(NamedTuple):
    """All that stays on the devices between steps, apart from weights. Updated in place."""

    caches: list[jax.Array]  # one for each layer of a group
    page_tables: list[jax.Array]  # for each group, int32 [slots, pages per sequence]
    # [max tokens + slots, stream width]: the body's output in the last step, then a row that each
    # slot keeps for a deferred sample. After a large step, only rows for the head are finished.
    # In a pipeline, a stage also finds its input here.
    hidden: jax.Array
    # int32 [slots]. With a draft head, as many follow for the samples after each draft token.
    last_tokens: jax.Array
    # In a stage that does not sample, these two have one row: XLA crashes on none.
    penalties: Penalties[jax.Array]
    masks: jax.Array  # uint8 [slots, vocabulary / 8]: the tokens that a grammar allows next
    lora_pool: LoraPool | None  # of adapters
    features: jax.Array | None  # [tile slots, tokens, (1 + deep stack) * hidden]: of images
    memories: dict[int, Memory] | None  # of recurrent layers, by their indices
    taps: jax.Array | None  # [max tokens, taps * hidden]: what a draft head reads of the last step
    drafts: Any  # only in a draft head's own state: `runtime.drafting.functions.Drafts`


def abstract_state(
    layout: Layout,
    capacity: Capacity,
    groups: Sequence[Group],
    max_model_len: int,
    lora_pool: LoraPool | None = None,
) -> State:
    model, slots = layout.model, capacity.max_num_seqs
    tiles = capacity.tiles if layout.is_first else None
    sampled = slots if layout.is_last and model.pooler is None else 1
    cache = abstract_cache(layout, capacity.num_pages, capacity.page_size)
    rows = -(-max_model_len // capacity.page_size)
    depth = 1 + (model.vision.deep_stack if model.vision else 0)
    taps = len(capacity.taps) * model.hidden_size
    drawn = 1 + (capacity.speculation.max_draft_tokens if capacity.speculation and taps else 0)
    fields = [
        [cache] * count_arrays(groups),
        [layout.array((slots, rows * group.shape.entries), jnp.int32) for group in groups],
        layout.array((capacity.max_num_batched_tokens + slots, model.stream_width), layout.dtype),
        layout.array((drawn * slots,), jnp.int32),
        jax.tree.map(
            lambda row: layout.array((sampled, *row.shape), row.dtype),
            penalties.blank(model.vocab_size),
        ),
        layout.array((sampled, mask_size(model.vocab_size)), jnp.uint8),
        lora_pool,
        tiles
        and layout.array((tiles.slots, tiles.tokens, depth * model.hidden_size), layout.dtype),
        abstract_memories(layout, capacity.state_rows) or None,
        layout.array((capacity.max_num_batched_tokens, taps), layout.dtype) if taps else None,
        None,
    ]
    return State._make(fields)


def _slots_to_write(state: State, slots: jax.Array) -> jax.Array:
    """Return the slots as indices for a scatter.

    Padding goes past the end, where a write is dropped. A negative index would wrap.
    """
    return jnp.where(slots < 0, len(state.last_tokens), slots)


def forward(
    model: Model,
    state: State,
    words: jax.Array,
    schedule_words: jax.Array | None = None,
    *,
    layout: Layout,
    groups: Sequence[Group],
    page_size: int,
    schedules: Schedules | None,
    taps: Sequence[int] = (),
    observed: bool = False,
    finished: bool = True,
    routes: RoutesFormat | None = None,
) -> tuple[State, list[jax.Array] | jax.Array | None]:
    """Run the decoder on a batch.

    If `observed`, return the residual stream around each layer. Otherwise, with `routes`, return
    the experts that the tokens took.
    """
    tokens = metadata.unpack(words, metadata.token(layout.model, len(windows_of(groups))))
    ids, slots, positions, slot_mapping = (
        tokens[f] for f in ("token_id", "slot", "position", "slot_mapping")
    )
    x, hidden, horizons = state.hidden[: len(ids)], state.hidden, tokens.get("horizon")
    if layout.is_first:
        known_ids = jnp.where(ids == LAST_SAMPLED, state.last_tokens[slots], ids)
        x = model.embed(known_ids)
    if (inputs := model.model.inputs) is not None:
        x = inputs(x, positions, tokens["token_type"])
    deep_stack: list[jax.Array] = []
    if state.features is not None:
        is_feature = (ids <= FIRST_FEATURE)[:, None]
        place = jnp.divmod(jnp.maximum(FIRST_FEATURE - ids, 0), state.features.shape[1])
        features = jnp.where(is_feature, state.features[place], 0)
        embeddings, *deep_stack = jnp.hsplit(features, features.shape[1] // x.shape[1])
        x = jnp.where(is_feature, embeddings, x)
    if layout.is_first and layout.model.layer_inputs:  # later stages and `finish` need them too
        x = model.with_layer_inputs(x, known_ids)
        hidden = jax.lax.dynamic_update_slice(hidden, x, (0, 0))
    tables, mappings = record_pages(
        *(state.page_tables, slots, positions, slot_mapping),
        shapes=[group.shape for group in groups],
        page_size=page_size,
        gpu=layout.gpu,
    )
    pagings = [
        Paging(mapping, RaggedBatch(slots, positions, table, None, horizons))
        for table, mapping in zip(tables, mappings, strict=True)
    ]
    by_layer = None
    if schedules is not None and schedule_words is not None:
        by_layer = schedules.by_layer(len(ids), schedule_words)
    caches = Caches(state.caches, groups, pagings, by_layer)
    memories = Memories(dict(state.memories), tokens["recurrence"]) if state.memories else None
    taken: list[jax.Array] = []
    stream = model(
        x,
        positions,
        caches,
        memories,
        finished=finished,
        rope_positions=tokens.get("rope"),
        deep_stack=deep_stack,
        taken=taken if routes else None,
    )
    state = state._replace(memories=memories.by_layer if memories else None)
    hidden = jax.lax.dynamic_update_slice(hidden, stream[-1], (0, 0))
    state = state._replace(caches=caches.arrays, page_tables=tables, hidden=hidden)
    if state.taps is not None:
        tapped = jnp.hstack([_tapped(model, stream, layer, layout) for layer in taps])
        state = state._replace(taps=jax.lax.dynamic_update_slice(state.taps, tapped, (0, 0)))
    if observed:
        return state, stream
    return state, routed_experts.gather(taken, routes) if routes else None


def _tapped(model: Model, stream: list[jax.Array], layer: int, layout: Layout) -> jax.Array:
    """Return a layer's input as transformers has it, or the final norm's output."""
    if layer < layout.model.num_layers:
        return layout.model.residual_scale * stream[layer]
    assert model.model.norm is not None
    return model.model.norm(stream[layer])


def finish(model: Model, state: State, words: jax.Array) -> tuple[State, None]:
    """Complete some rows of the body's output, each of which must be named only once."""
    rows = metadata.unpack(words, metadata.FINISH)
    x = model.finish(state.hidden[rows["index"]], rows["position"])
    places = jnp.where(rows["position"] < 0, len(state.hidden), rows["index"])
    return state._replace(hidden=state.hidden.at[places, : x.shape[1]].set(x, mode="drop")), None


def sample(
    model: Model,
    state: State,
    words: jax.Array,
    drafted: jax.Array | None = None,
    *,
    gpu: Gpu | None,
    full: bool,
    processed: bool = False,
) -> tuple[State, jax.Array]:
    """Sample a token for each row, and return it in the first column.

    Only the `full` program pays for penalties and masks, and for the other columns of `Logprobs`.
    Those are the model's own, or if `processed`, of the distribution that the token is drawn from.
    """
    rows = metadata.unpack(words, metadata.SAMPLE)
    logits = model.logits(state.hidden[rows["index"]])
    altered = logits
    if full:
        altered = _masked(penalties.apply(logits, state.penalties, rows, drafted), state, rows)
    settings = sampling.Sampling._make(rows[field] for field in sampling.Sampling._fields)
    drawn = sampling.sample(altered, settings, gpu=gpu)
    slots, tokens = _slots_to_write(state, rows["slot"]), jnp.maximum(drawn, 0)
    places = slots + rows["depth"] * len(state.masks)
    state = state._replace(last_tokens=state.last_tokens.at[places].set(tokens, mode="drop"))
    reported = jnp.where(drawn == sampling.NON_FINITE, NON_FINITE, drawn)[:, None]
    if not full:
        return state, reported
    counted = jnp.where(rows["is_tentative"], len(state.last_tokens), slots)
    state = state._replace(penalties=penalties.count(state.penalties, counted, tokens))
    if processed:
        logits = processed_logits(altered, settings, tokens)
    return state, jnp.hstack([reported, logprobs.compute(logits, tokens)[:, 1:]])


def count_accepted(
    _: Model, state: State, accepted: jax.Array, is_wanted: jax.Array
) -> tuple[State, None]:
    """Count the tentative samples that stand, for penalties. Both arguments are int32 [slots]."""
    table, slots = state.penalties, jnp.arange(len(accepted))
    for depth, tokens in enumerate(state.last_tokens.reshape(-1, len(slots))):
        stands = (is_wanted != 0) & (depth <= accepted)
        table = penalties.count(table, jnp.where(stands, slots, len(slots)), tokens)
    return state._replace(penalties=table), None


def _masked(logits: jax.Array, state: State, rows: dict[str, jax.Array]) -> jax.Array:
    bits = state.masks[rows["slot"]][:, :, None] >> jnp.arange(8, dtype=jnp.uint8) & 1
    allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] >= rows["is_masked"][:, None]
    return logits + jnp.where(allowed, 0, -jnp.inf)  # by adding, so that a NaN is still noticed


def score(model: Model, state: State, words: jax.Array) -> tuple[State, Logprobs]:
    """Return the logprobs of given tokens: those of a prompt."""
    rows = metadata.unpack(words, metadata.SCORE)
    return state, logprobs.compute(model.logits(state.hidden[rows["index"]]), rows["token_id"])


def with_adapters(
    function: Callable[..., tuple[State, Any]], record: np.dtype, layout: Layout
) -> Callable[..., tuple[State, Any]]:
    """Wrap `forward`, `finish`, `sample` or `score` for a batch whose metadata names adapters."""

    def adapted(model: Model, state: State, words: jax.Array, *rest: Any) -> tuple[State, Any]:
        assert state.lora_pool is not None
        slots = metadata.unpack(words, record)["adapter"]
        return function(bind(model, layout, state.lora_pool, slots), state, words, *rest)

    return adapted


def set_adapter(
    _: Model, state: State, rows: jax.Array, where: jax.Array, ranks: jax.Array
) -> tuple[State, jax.Array]:
    """Write rows of an adapter at `where`: a slot and a row. The result only marks the end."""
    assert state.lora_pool is not None
    slot, row = where
    matrices = jax.lax.dynamic_update_slice(
        state.lora_pool.matrices, rows[None], (slot, row, 0 * row)
    )
    return state._replace(
        lora_pool=LoraPool(matrices, state.lora_pool.ranks.at[:, slot].set(ranks))
    ), slot


def mark(_: Model, state: State) -> tuple[State, jax.Array]:
    """Return a value that is ready when all earlier programs have run, and fails if one did."""
    return state, state.hidden[0, 0]


def set_pages(
    _: Model, state: State, slot: jax.Array, pages: jax.Array, *, groups: Sequence[Group]
) -> tuple[State, None]:
    """Set a slot's page tables, from pages [pages in a row, rows]."""
    tables = page_tables.fill(state.page_tables, groups, slot, pages)
    return state._replace(page_tables=tables), None


def set_masks(_: Model, state: State, words: jax.Array, masks: jax.Array) -> tuple[State, None]:
    """Give slots their masks. Each keeps its row of the body's output, in case its mask is late."""
    rows = metadata.unpack(words, metadata.MASK)
    slots = _slots_to_write(state, rows["slot"])
    kept = len(state.hidden) - len(state.masks) + slots
    return state._replace(
        hidden=state.hidden.at[kept].set(state.hidden[rows["index"]], mode="drop"),
        masks=state.masks.at[slots].set(masks, mode="drop"),
    ), None


def set_penalties(
    _: Model, state: State, slot: jax.Array, entry: Penalties[jax.Array]
) -> tuple[State, None]:
    table = jax.tree.map(lambda array, row: array.at[slot].set(row), state.penalties, entry)
    return state._replace(penalties=table), None
