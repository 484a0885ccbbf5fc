"""A draft head's part of a step, as pure functions. In the order in which they run:

1. `locate` finds where each sequence stands, as the host has not read the last step's verdict.
2. `draft` makes one draft token for each sequence, and runs again for the next.
3. `place_tokens` and `place_samples` put both into the target's batch metadata.
4. `accept` follows the target's sampler. It counts the accepted tokens, and gives the head's cache
   an entry for each of the step's tokens.

The entry at a position is of the hidden states there and the next token. So it is written in the
same step as the target's, and lies in a page of the same number.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.config.draft_head import DraftHeadConfig
from jaxllm.layers.kv_cache import Paging, abstract_cache
from jaxllm.models.draft_heads.modules import DraftHead, Tables
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.step import metadata
from jaxllm.runtime.step.functions import State
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.types.step import Capacity
from pallas_kernels import sampling
from pallas_kernels.attention import RaggedBatch
from pallas_kernels.delta_rule.schedule import SOURCE

DRAWN = NOT_FORCED = SETTLED = NO_TOKEN = -1

# A sequence whose chunk has draft tokens or slack.
SEQUENCE = np.dtype([("slot", np.int32), ("start", np.int32), ("slack", np.int32)])
# Beside each token of the target's batch.
TOKEN = np.dtype(
    [
        ("depth", np.int32),  # its place in the chunk of such a sequence, or else SETTLED
        ("next_id", np.int32),  # the token after it, or DRAWN
        ("drafts", np.int32),  # of its chunk
        ("forced", np.int32),  # how many of those a benchmark accepts, or NOT_FORCED
    ]
)
_FOLLOW_THE_POSITION = ("position", "rope", "horizon")  # fields of the target's tokens
_OF_A_DRAW = ("key_low", "key_high", "bans_stops")  # fields of its samples


def place_record(groups: int) -> np.dtype:
    """Return the dtype of all that the host works out from a token's position."""
    return np.dtype(
        [
            ("position", np.int32),
            ("slot_mapping", np.int32, (groups,)),
            *((name, metadata.SAMPLE[name]) for name in _OF_A_DRAW),
            ("source", np.int32),  # the row of recurrent state, for a chunk that starts here
        ]
    )


class Drafts(NamedTuple):
    """What a head keeps for each slot."""

    tokens: jax.Array  # int32 [slots, 1 + most drafts]: the last sampled token, then the drafts
    features: jax.Array  # [slots, hidden]: of the token before the newest of those
    positions: jax.Array  # int32 [slots]: of that last sampled token
    places: jax.Array  # int32 [slots, 1 + most drafts, words]: a `place_record` for each token


class Lent(NamedTuple):
    """The target's arrays that a head reads."""

    tables: Tables
    taps: jax.Array  # as in `State`
    last_tokens: jax.Array


def abstract_state(layout: Layout, capacity: Capacity, max_model_len: int) -> State:
    """Return a head's state. `capacity` is the target's."""
    assert capacity.speculation is not None and isinstance(layout.model, DraftHeadConfig)
    slots, tokens = capacity.max_num_seqs, 1 + capacity.speculation.max_draft_tokens
    words = place_record(len(capacity.windows)).itemsize // 4
    drafts: Any = (
        layout.array((slots, tokens), jnp.int32),
        layout.array((slots, layout.model.hidden_size), layout.dtype),
        layout.array((slots,), jnp.int32),
        layout.array((slots, tokens, words), jnp.int32),
    )
    fields: dict[str, Any] = dict.fromkeys(State._fields) | {
        "caches": [abstract_cache(layout, capacity.num_pages, capacity.page_size)],
        "page_tables": [layout.array((slots, -(-max_model_len // capacity.page_size)), jnp.int32)],
        "drafts": Drafts(*drafts),
    }
    return State(**fields)


def locate(_: DraftHead, state: State, words: jax.Array, places: jax.Array) -> tuple[State, None]:
    """Choose each sequence's places, from the possible [sequences, 1 + 2 * most drafts, words]."""
    drafts, rows = state.drafts, metadata.unpack(words, SEQUENCE)
    accepted = jnp.clip(drafts.positions[rows["slot"]] - rows["start"], 0, rows["slack"])
    indices = accepted[:, None] + jnp.arange(drafts.places.shape[1])
    chosen = places[jnp.arange(len(places))[:, None], indices]
    updated = drafts.places.at[_to_write(drafts, rows["slot"])].set(chosen, mode="drop")
    return state._replace(drafts=drafts._replace(places=updated)), None


def draft(
    head: DraftHead,
    state: State,
    words: jax.Array,
    depth: jax.Array,
    schedule_words: jax.Array | None,
    lent: Lent,
    *,
    record: np.dtype,
    page_size: int,
    schedules: Schedules | None,
) -> tuple[State, None]:
    """Draw the token after each row's token at `depth`. `words` are rows of `metadata.SAMPLE`."""
    logits, state = predict(
        *(head, state, words, depth, schedule_words, lent),
        record=record,
        page_size=page_size,
        schedules=schedules,
    )
    drafts, rows = state.drafts, metadata.unpack(words, metadata.SAMPLE)
    # With the target's random key for that position, so the two agree wherever they nearly do.
    rows |= metadata.unpack(drafts.places[rows["slot"], depth], record)
    settings = sampling.Sampling._make(rows[field] for field in sampling.Sampling._fields)
    drawn = jnp.maximum(sampling.sample(logits, settings, gpu=head.gpu), 0)
    tokens = drafts.tokens.at[_to_write(drafts, rows["slot"]), depth + 1].set(drawn, mode="drop")
    return state._replace(drafts=drafts._replace(tokens=tokens)), None


def predict(
    head: DraftHead,
    state: State,
    words: jax.Array,
    depth: jax.Array,
    schedule_words: jax.Array | None,
    lent: Lent,
    *,
    record: np.dtype,
    page_size: int,
    schedules: Schedules | None,
) -> tuple[jax.Array, State]:
    """Return the logits that `draft` draws from, and the state with the next features."""
    drafts, slots = state.drafts, metadata.unpack(words, metadata.SAMPLE)["slot"]
    # The head runs one position before the token that it reads. `accept` wrote the first entry.
    before = metadata.unpack(drafts.places[slots, jnp.maximum(depth - 1, 0)], record)
    positions = jnp.where(slots < 0, -1, before["position"] - (depth == 0))
    mapping = jnp.where((slots < 0) | (depth == 0), -1, before["slot_mapping"][:, 0])
    state, paging = _with_pages(
        state, slots, positions, mapping, page_size, schedules, schedule_words
    )
    features, next_ids = drafts.features[slots], drafts.tokens[slots, depth]
    x, cache = head.mix(features, next_ids, positions, paging, state.caches[0], lent.tables)
    logits, features = head.predict(x, positions, lent.tables)
    features = drafts.features.at[_to_write(drafts, slots)].set(features, mode="drop")
    return logits, state._replace(caches=[cache], drafts=drafts._replace(features=features))


def place_tokens(
    _: DraftHead,
    state: State,
    words: jax.Array,
    own_words: jax.Array,
    *,
    token: np.dtype,
    record: np.dtype,
) -> tuple[State, jax.Array]:
    """Return the target's batch metadata with the real ids and places of unsettled tokens."""
    drafts, tokens = state.drafts, metadata.unpack(words, token)
    slots, depth = tokens["slot"], metadata.unpack(own_words, TOKEN)["depth"]
    place = metadata.unpack(drafts.places[slots, depth], record)
    moved = place["position"] - tokens["position"]
    changes = {name: (tokens[name].T + moved).T for name in _FOLLOW_THE_POSITION if name in tokens}
    changes |= {"token_id": drafts.tokens[slots, depth], "slot_mapping": place["slot_mapping"]}
    if "recurrence" in tokens:
        source = metadata.unpack(drafts.places[slots, 0], record)["source"]
        changes["recurrence"] = tokens["recurrence"].at[:, SOURCE].set(source)
    return state, _changed(words, token, changes, depth != SETTLED)


def place_samples(
    _: DraftHead, state: State, words: jax.Array, has_slack: jax.Array, *, record: np.dtype
) -> tuple[State, tuple[jax.Array, jax.Array]]:
    """Return the target's sampling metadata with the random keys of the real positions.

    With it come the draft tokens that each row follows, [rows, most drafts].
    """
    rows = metadata.unpack(words, metadata.SAMPLE)
    place = metadata.unpack(state.drafts.places[rows["slot"], rows["depth"]], record)
    changes = {name: place[name] for name in _OF_A_DRAW}
    drafted = state.drafts.tokens[rows["slot"], 1:]
    drafted = jnp.where(jnp.arange(drafted.shape[1]) < rows["depth"][:, None], drafted, NO_TOKEN)
    return state, (_changed(words, metadata.SAMPLE, changes, has_slack != 0), drafted)


def accept(
    head: DraftHead,
    state: State,
    words: jax.Array,
    own_words: jax.Array,
    lent: Lent,
    *,
    token: np.dtype,
    page_size: int,
    schedules: Schedules | None,
) -> tuple[State, jax.Array]:
    """Take in a step of the target's. Returns each slot's accepted draft tokens, int32 [slots]."""
    drafts, tokens, own = (
        state.drafts,
        metadata.unpack(words, token),
        metadata.unpack(own_words, TOKEN),
    )
    slots, positions, depth = tokens["slot"], tokens["position"], jnp.maximum(own["depth"], 0)
    drawn = lent.last_tokens.reshape(-1, len(drafts.tokens)).T[slots]
    is_draft = jnp.arange(drawn.shape[1] - 1) < own["drafts"][:, None]
    agrees = is_draft & (drawn[:, :-1] == drafts.tokens[slots, 1:])
    accepted = jnp.cumprod(agrees.astype(jnp.int32), axis=1).sum(axis=1, dtype=jnp.int32)
    accepted = jnp.where(own["forced"] == NOT_FORCED, accepted, own["forced"])
    is_drawn = own["next_id"] == DRAWN
    next_ids = jnp.where(is_drawn, drawn[jnp.arange(len(slots)), depth], own["next_id"])

    features = head.features(lent.taps[: len(slots)])
    idle = jnp.asarray(schedules.idle(len(slots))) if schedules else None
    mapping = tokens["slot_mapping"][:, 0]
    state, paging = _with_pages(state, slots, positions, mapping, page_size, schedules, idle)
    # Keys and values are all that is used, so attention itself is never compiled.
    _, cache = head.mix(features, next_ids, positions, paging, state.caches[0], lent.tables)

    last = _to_write(drafts, jnp.where(is_drawn & (depth == accepted), slots, -1))
    drafts = drafts._replace(
        tokens=drafts.tokens.at[last, 0].set(next_ids, mode="drop"),
        features=drafts.features.at[last].set(features, mode="drop"),
        positions=drafts.positions.at[last].set(positions + 1, mode="drop"),
    )
    by_slot = jnp.zeros_like(drafts.positions).at[last].set(accepted, mode="drop")
    return state._replace(caches=[cache], drafts=drafts), by_slot


def set_pages(_: DraftHead, state: State, slot: jax.Array, pages: jax.Array) -> tuple[State, None]:
    """Set a slot's page table, from the target's pages [pages in a row, rows]."""
    return state._replace(page_tables=[state.page_tables[0].at[slot].set(pages[0])]), None


def _to_write(drafts: Drafts, slots: jax.Array) -> jax.Array:
    """Send padding past the end, where a write is dropped. A negative index would wrap."""
    return jnp.where(slots < 0, len(drafts.tokens), slots)


def _with_pages(
    state: State,
    slots: jax.Array,
    positions: jax.Array,
    mapping: jax.Array,
    page_size: int,
    schedules: Schedules | None,
    schedule_words: jax.Array | None,
) -> tuple[State, Paging]:
    """Enter the pages that tokens write in the page table, and return how attention finds them."""
    writing = _to_write(state.drafts, jnp.where(mapping < 0, -1, slots))
    entries = state.page_tables[0].at[writing, positions // page_size]
    table, schedule = entries.set(mapping // page_size, mode="drop"), None
    if schedules is not None and schedule_words is not None:
        schedule = schedules.by_layer(len(slots), schedule_words)[0]
    paging = Paging(mapping, RaggedBatch(slots, positions, table, schedule, None))
    return state._replace(page_tables=[table]), paging


def _changed(
    words: jax.Array, dtype: np.dtype, changes: dict[str, jax.Array], where: jax.Array
) -> jax.Array:
    """Return packed words in which the entries `where` have these fields replaced."""
    fields = metadata.unpack(words, dtype) | changes
    as_words = partial(jax.lax.bitcast_convert_type, new_dtype=jnp.int32)
    packed = jnp.hstack([as_words(each).reshape(len(words), -1) for each in fields.values()])
    return jnp.where(where[:, None], packed, words)
