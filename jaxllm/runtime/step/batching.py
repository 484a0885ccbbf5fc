"""Turns a step plan into batch metadata, at the cost of a few list operations for each sequence."""

import hashlib
from array import array
from collections.abc import Callable, Mapping
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from jaxllm.runtime.step import metadata, penalties
from jaxllm.types.requests import SamplerSettings
from jaxllm.types.step import NO_ADAPTER, Admission, Capacity, Chunk, Mask, StateRows
from pallas_kernels.delta_rule import schedule

MAX_SHORT_CHUNK = 32  # tokens, which fill one of attention's tiles
_NEVER = 2**31 - 1  # as a position
_SETTINGS = (
    *("temperature", "min_p", "top_p", "top_k"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


# A chunk that samples, and the index just past its row of the forward pass's output.
type Sampled = tuple[Chunk, int]


class Placed(NamedTuple):
    """A step's chunks in batch order, with the index just past each one's last token."""

    chunks: list[Chunk]
    ends: list[int]
    num_decodes: int
    by_rank: tuple["Placed", ...] = ()  # its parts, which are padded alike, if attention has ranks

    @property
    def num_rows(self) -> int:
        """The fewest rows that hold it."""
        if self.by_rank:
            return len(self.by_rank) * max(part.num_rows for part in self.by_rank)
        return self.ends[-1] if self.ends else 0

    @property
    def sampled(self) -> list[Sampled]:
        return [pair for pair in zip(self.chunks, self.ends, strict=True) if pair[0].samples]


def place(chunks: list[Chunk], by_prefix: Callable[[Chunk], bytes] | None = None) -> Placed:
    """Order a step's chunks: decodes, short chunks, then the others from the longest context down.

    That is the order in which attention's kernels take over from each other. Among the first two,
    `by_prefix` brings together those that can share their reading.
    """
    decodes = [chunk for chunk in chunks if len(chunk.token_ids) == 1]
    longer = [chunk for chunk in chunks if len(chunk.token_ids) > 1]
    short = [chunk for chunk in longer if len(chunk.token_ids) <= MAX_SHORT_CHUNK]
    long = [chunk for chunk in longer if len(chunk.token_ids) > MAX_SHORT_CHUNK]
    long.sort(key=lambda chunk: -chunk.start - len(chunk.token_ids))
    if by_prefix:
        decodes.sort(key=by_prefix)
        short.sort(key=by_prefix)
    ordered = decodes + short + long
    ends = list(accumulate([len(chunk.token_ids) for chunk in ordered]))
    return Placed(ordered, ends, len(decodes))


def before_draft_tokens(chunk: Chunk, end: int) -> list[Sampled]:
    """Return the chunk cut before each of its draft tokens, to sample in that token's place."""
    return [
        (Chunk(chunk.slot, chunk.start, chunk.token_ids[:-short], [], True), end - short)
        for short in range(chunk.num_draft_tokens, 0, -1)
    ]


def token_metadata(
    placed: Placed, adapters: list[int], capacity: Capacity, record: np.dtype, bucket: int
) -> np.ndarray:
    """Return each token's metadata, padded to `bucket`. `adapters` maps slots to adapter slots."""
    if parts := placed.by_rank:
        own = (adapters, capacity, record, bucket // len(parts))
        return np.concatenate([token_metadata(part, *own) for part in parts])
    tokens, count = metadata.padding(record, bucket), placed.num_decodes
    if decodes := placed.chunks[:count]:
        _fill_decodes(tokens[:count], decodes, adapters, capacity.page_size)
    if longer := placed.chunks[count:]:
        _fill_longer(tokens[count : placed.num_rows], longer, adapters, capacity.page_size)
    return tokens


def _fill_decodes(tokens: np.ndarray, chunks: list[Chunk], adapters: list[int], size: int) -> None:
    tokens["token_id"] = [chunk.token_ids[0] for chunk in chunks]
    tokens["slot"] = [chunk.slot for chunk in chunks]
    tokens["position"] = [chunk.start for chunk in chunks]
    tokens["adapter"] = [adapters[chunk.slot] for chunk in chunks]
    pages = np.fromiter(chain.from_iterable([chunk.pages for chunk in chunks]), np.int32)
    rows = pages.reshape(tokens["slot_mapping"].shape)
    tokens["slot_mapping"] = rows * size + tokens["position"][:, None] % size


def _fill_longer(tokens: np.ndarray, chunks: list[Chunk], adapters: list[int], size: int) -> None:
    token_ids, pages, groups = array("i"), array("i"), tokens["slot_mapping"].shape[1]
    by_chunk = []
    for chunk in chunks:
        # What turns a token's index into its position, and a position's row into one of `pages`.
        shifts = chunk.start - len(token_ids), len(pages) // groups - chunk.start // size
        by_chunk.append((chunk.slot, adapters[chunk.slot], *shifts))
        token_ids.fromlist(chunk.token_ids)
        pages.fromlist(chunk.pages)
    counts = [len(chunk.token_ids) for chunk in chunks]
    by_token = np.array(by_chunk, np.int32).T.repeat(counts, axis=1)
    tokens["slot"], tokens["adapter"], to_position, to_row = by_token
    positions = np.arange(len(tokens), dtype=np.int32) + to_position
    rows = np.asarray(pages).reshape(-1, groups).take(positions // size + to_row, axis=0)
    tokens["token_id"], tokens["position"] = np.asarray(token_ids), positions
    tokens["slot_mapping"] = rows * size + positions[:, None] % size


def recurrence(placed: Placed, states: Mapping[int, StateRows], bucket: int) -> np.ndarray:
    """Return the tokens' `recurrence` field, from the rows of state that each slot uses."""
    if parts := placed.by_rank:
        return np.concatenate([recurrence(part, states, bucket // len(parts)) for part in parts])
    runs = [schedule.Run(len(chunk.token_ids), *states[chunk.slot]) for chunk in placed.chunks]
    return schedule.plan(runs, bucket)


def finish_metadata(placed: Placed, tokens: np.ndarray) -> np.ndarray:
    """Return the `finish` program's metadata: an entry for each row that is sampled or scored."""
    is_read = np.zeros(len(tokens), bool)
    for chunk, end in zip(placed.chunks, placed.ends, strict=True):
        if chunk.samples:
            is_read[end - 1 - chunk.num_draft_tokens : end] = True
        if chunk.targets:
            is_read[end - len(chunk.token_ids) :][: len(chunk.targets)] = True
    rows = metadata.padding(metadata.FINISH, int(is_read.sum()))
    rows["index"] = np.flatnonzero(is_read)
    for field in ("position", "adapter"):
        rows[field] = tokens[field][is_read]
    return rows


def score_metadata(placed: Placed, adapters: list[int]) -> np.ndarray:
    """Return the `score` program's metadata: an entry for each prompt token that is scored."""
    rows = [
        (*row, adapters[chunk.slot])
        for chunk, end in zip(placed.chunks, placed.ends, strict=True)
        if chunk.targets
        for row in enumerate(chunk.targets, end - len(chunk.token_ids))
    ]
    return np.array(rows, metadata.SCORE)


def mask_inputs(
    constrained: list[Sampled], masks: Mapping[int, Mask | None], shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the metadata and the bitmasks, uint8 of this `shape`, for the `set_masks` program."""
    rows, bits = metadata.padding(metadata.MASK, shape[0]), np.zeros(shape, np.uint8)
    rows[: len(constrained)] = [(end - 1, chunk.slot) for chunk, end in constrained]
    for row, (chunk, _) in enumerate(constrained):
        if (mask := masks.get(chunk.slot)) is not None:
            bits[row] = np.frombuffer(mask, np.uint8)
    return metadata.pack(rows), bits


class SlotSettings:
    """The sampling settings and the adapter of the sequence in each slot."""

    def __init__(self, capacity: Capacity) -> None:
        slots = capacity.max_num_seqs
        self.settings = [SamplerSettings()] * slots
        self.adapters = [NO_ADAPTER] * slots
        self.needs_full_sampler = np.zeros(slots, bool)
        self._metadata = metadata.padding(metadata.SAMPLE, slots)
        self._keys = np.zeros(slots, np.uint64)
        self._first_stop = np.zeros(slots, np.int64)  # the position from which it may stop
        self._second_text_at = np.zeros(slots, np.int64)

    def admit(self, admission: Admission) -> None:
        slot, request = admission.slot, admission.request
        self._metadata["adapter"][slot] = self.adapters[slot] = admission.adapter_slot
        self._first_stop[slot] = len(request.prompt_token_ids) + request.sampler.min_tokens
        self._second_text_at[slot] = request.second_text_at or _NEVER

    def set_sampler(self, slot: int, settings: SamplerSettings) -> None:
        if settings is self.settings[slot]:  # a pooler's requests all have the same
            return
        self.settings[slot] = settings
        self.needs_full_sampler[slot] = (
            penalties.are_used(settings) or settings.logprobs is not None
        )
        entry = self._metadata[slot]
        entry["slot"], entry["has_bias"] = slot, bool(settings.logit_bias)
        for name in _SETTINGS:
            entry[name] = getattr(settings, name)
        identity = f"{settings.seed} {settings.sample_index}".encode()
        self._keys[slot] = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())

    def token_types(self, tokens: np.ndarray) -> np.ndarray:
        """Return whether each token, by its metadata, is in the second text of a pair."""
        return tokens["position"] >= self._second_text_at[tokens["slot"]]

    def sample_metadata(self, sampled: list[Sampled], bucket: int) -> np.ndarray:
        """Return the `sample` program's metadata, with random keys, padded to `bucket`."""
        slots = np.array([chunk.slot for chunk, _ in sampled])
        positions = np.array([chunk.start + len(chunk.token_ids) for chunk, _ in sampled])
        padded = metadata.padding(metadata.SAMPLE, bucket)
        rows = padded[: len(slots)]
        rows[:] = self._metadata[slots]
        rows["index"] = [end - 1 for _, end in sampled]
        self.fill_draws(rows, slots, positions)
        return padded

    def fill_draws(self, rows: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> None:
        """Set the fields that follow from the position of the token that is drawn."""
        rows["bans_stops"] = positions < self._first_stop[slots]
        keys = _splitmix64(self._keys[slots], positions.astype(np.uint64))
        rows["key_low"], rows["key_high"] = keys.astype(np.uint32), (keys >> 32).astype(np.uint32)


def _splitmix64(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    bits = seeds + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
