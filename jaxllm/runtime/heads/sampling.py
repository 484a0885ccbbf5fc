"""The head for generation: samples a step's tokens, verifies draft tokens and scores prompts."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.heads.head import Finish, ReadResult
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching, logprobs, metadata, penalties
from jaxllm.types.logprobs import PackedLogprobs, pack_columns
from jaxllm.types.step import Admission, Chunk, Mask, StepPlan, StepResult

type BySlot[T] = dict[int, T]
type Drawn = tuple[int, PackedLogprobs | None]
type CountAccepted = Callable[[Chunk, list[Drawn]], int]  # may wait for the devices
type ReadScores = Callable[[], BySlot[list[PackedLogprobs]]]


class SamplingHead:
    """Implements `Head` with the `sample` and `score` programs.

    `altered` says, by adapter slot, whether that adapter has matrices for the LM head.
    """

    def __init__(
        self, stage: Stage, slots: batching.SlotSettings, altered: Mapping[int, bool]
    ) -> None:
        self._run, self._programs = stage.run, stage.programs
        self._slots, self._altered = slots, altered
        self._masks: BySlot[Mask | None] = {}  # what the devices hold

    def admit(self, admission: Admission) -> None:
        self._masks.pop(admission.slot, None)  # a sleep may have emptied the devices
        if penalties.are_used(admission.request.sampler):
            entry = penalties.of(admission, self._programs.layout.model.vocab_size)
            self._run("set_penalties", np.array(admission.slot, np.int32), entry)

    def dispatch(self, placed: batching.Placed) -> ReadResult:
        return partial(_read, self._sample(placed.sampled), self._score(placed))

    def begin(self, plan: StepPlan, placed: batching.Placed) -> Finish:
        read_scores = self._score(placed)
        # A deferred sample's row was kept in its slot's place, after the rows of the step's tokens.
        first_kept = self._programs.capacity.max_num_batched_tokens
        sampled = placed.sampled + [
            (chunk, first_kept + chunk.slot + 1) for chunk in plan.chunks if not chunk.token_ids
        ]

        def finish(masks: Mapping[int, Mask | None]) -> ReadResult:
            late = set(plan.constrained).difference(masks)
            masked = {slot for slot, mask in masks.items() if mask is not None}
            self._set_masks(sampled, late | masked, masks)
            on_time = [pair for pair in sampled if pair[0].slot not in late]
            return partial(_read, self._sample(on_time, masked), read_scores)

        return finish

    def _set_masks(
        self, sampled: list[batching.Sampled], slots: set[int], masks: Mapping[int, Mask | None]
    ) -> None:
        """Upload the masks of `slots`. A slot whose mask is late keeps its hidden state.

        Within a string, a mask is mostly the same as the last, and then it is not sent again.
        """
        slots = {
            each for each in slots if each not in masks or masks[each] != self._masks.get(each)
        }
        if constrained := [pair for pair in sampled if pair[0].slot in slots]:
            name = f"set_masks_{bucket_for(len(constrained), self._programs.row_buckets)}"
            shape = self._programs[name].idle_inputs[1].shape
            self._run(name, *batching.mask_inputs(constrained, masks, shape))
            self._masks.update((chunk.slot, masks.get(chunk.slot)) for chunk, _ in constrained)

    def _sample(self, sampled: list[batching.Sampled], masked: Collection[int] = ()) -> ReadResult:
        drafting = [(chunk, end) for chunk, end in sampled if chunk.num_draft_tokens]
        rows = sampled + [row for pair in drafting for row in batching.before_draft_tokens(*pair)]
        most = self._programs.row_buckets[-1]
        blocks = [self._draw(rows[at : at + most], masked) for at in range(0, len(rows), most)]
        count_accepted = self._start_verifying()

        def read() -> StepResult:
            drawn = chain.from_iterable(block() for block in blocks)
            last = {chunk.slot: one for (chunk, _), one in zip(sampled, drawn, strict=False)}
            accepted = {}
            for chunk, _ in drafting:
                each = [*islice(drawn, chunk.num_draft_tokens), last[chunk.slot]]
                last[chunk.slot], *accepted[chunk.slot] = each[: 1 + count_accepted(chunk, each)]
            return StepResult(
                {slot: token for slot, (token, _) in last.items()},
                {slot: entry for slot, (_, entry) in last.items() if entry is not None},
                {},
                accepted,
            )

        return read

    def _draw(
        self, sampled: list[batching.Sampled], masked: Collection[int]
    ) -> Callable[[], Iterable[Drawn]]:
        slots = [chunk.slot for chunk, _ in sampled]
        bucket = bucket_for(len(slots), self._programs.row_buckets)
        full = bool(masked) or self._slots.needs_full_sampler[slots].any()
        rows = self._slots.sample_metadata(sampled, bucket)
        if masked:
            rows["is_masked"][: len(slots)] = [slot in masked for slot in slots]
            rows["bans_stops"] &= ~rows["is_masked"]
        kind = "sample_lora" if self._alters_head(rows) else "sample_full" if full else "sample"
        drawn = self._run(f"{kind}_{bucket}", *self._inputs(sampled, rows, kind != "sample"))
        wanted = [self._slots.settings[slot].logprobs for slot in slots] if full else []

        def read() -> Iterable[Drawn]:
            words = np.asarray(drawn)
            entries: list[PackedLogprobs | None] = [None] * len(slots)
            if any(top is not None for top in wanted):
                entries = _packed(words, wanted)
            return zip(words[:, 0].tolist(), entries, strict=False)

        return read

    def _inputs(self, sampled: list[batching.Sampled], rows: np.ndarray, full: bool) -> list[Any]:
        """Return the inputs of the `sample` program, or of a `full` one."""
        return [metadata.pack(rows)]

    def _start_verifying(self) -> CountAccepted:
        """Start whatever follows a step's samples. Here the host compares the draft tokens."""
        return _count_accepted

    def _score(self, placed: batching.Placed) -> ReadScores:
        wanted = [
            (chunk.slot, len(chunk.targets), self._slots.settings[chunk.slot].prompt_logprobs or 0)
            for chunk in placed.chunks
            if chunk.targets is not None
        ]
        if not wanted:
            return dict
        rows = batching.score_metadata(placed, self._slots.adapters)
        name = "score_lora" if self._alters_head(rows) else "score"
        padded = metadata.in_blocks(rows, self._programs.scored_rows)
        blocks = [self._run(name, metadata.pack(block)) for block in padded]

        def read() -> BySlot[list[PackedLogprobs]]:
            words = np.concatenate([np.asarray(block) for block in blocks])
            ends = accumulate(count for _, count, _ in wanted)
            return {
                slot: pack_columns(*logprobs.columns_of(words[end - count : end], top))
                for (slot, count, top), end in zip(wanted, ends, strict=True)
            }

        return read

    def _alters_head(self, rows: np.ndarray) -> bool:
        """Return whether any row's adapter alters the LM head, which few adapters do."""
        return bool(self._altered) and any(map(self._altered.get, set(rows["adapter"].tolist())))


def _read(read_samples: ReadResult, read_scores: ReadScores) -> StepResult:
    result = read_samples()
    result.prompt_logprobs = read_scores()
    return result


def _packed(words: np.ndarray, wanted: list[int | None]) -> list[PackedLogprobs | None]:
    """Pack each row's logprobs with its `wanted` number of top tokens, or give None for it."""
    by_top = {
        top: pack_columns(*logprobs.columns_of(words, top))
        for top in set(wanted)
        if top is not None
    }
    return [None if top is None else by_top[top][row] for row, top in enumerate(wanted)]


def _count_accepted(chunk: Chunk, drawn: list[Drawn]) -> int:
    """Count the draft tokens before the first that differs from the token sampled in its place.

    A token's random key depends only on its position. So while each draft token is accepted, the
    next sample is the very one that would be drawn without speculation.
    """
    for index, draft_token in enumerate(chunk.token_ids[-chunk.num_draft_tokens :]):
        if drawn[index][0] != draft_token:
            return index
    return chunk.num_draft_tokens
