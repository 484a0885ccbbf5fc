"""The host's side of a draft head. It plans for every verdict that it has not read yet."""

import random
from collections.abc import Callable, Mapping
from itertools import chain

import jax
import numpy as np

from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.drafting.functions import DRAWN, NO_TOKEN, NOT_FORCED, SEQUENCE, SETTLED, TOKEN
from jaxllm.runtime.drafting.stage import HeadStage
from jaxllm.runtime.heads.sampling import CountAccepted, SamplingHead
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import batching, metadata, penalties
from jaxllm.types.step import Admission, Chunk, StepPlan
from pallas_kernels.attention.planner import Runs

type Words = np.ndarray | jax.Array


class Drafter:
    """Runs the programs of `functions.py` around the target's."""

    def __init__(self, stage: HeadStage, slots: batching.SlotSettings) -> None:
        self._stage, self._programs, self._slots = stage, stage.programs, slots
        self._capacity = capacity = stage.programs.capacity
        assert capacity.speculation is not None
        self._most, self._rates = capacity.speculation.max_draft_tokens, capacity.speculation.forced
        self._depths = [stage.put(np.array(depth, np.int32)) for depth in range(self._most)]
        self._rng = random.Random(0)  # the same on every host
        self._admissions: dict[int, Admission] = {}
        # By slot: the row of recurrent state after each token of its last chunk with draft tokens.
        self._state_rows: dict[int, list[int]] = {}
        self._unsettled: dict[int, Chunk] = {}  # of this step: those with draft tokens or slack
        self._inputs: tuple[Words, Words] | None = None  # for this step's `accept`

    def admit(self, admission: Admission) -> None:
        self._admissions[admission.slot] = admission

    def before_forward(self, plan: StepPlan, placed: batching.Placed, tokens: np.ndarray) -> Words:
        """Draft, and return the target's batch metadata, with the drafts in their places."""
        chunks = [chunk for chunk in plan.chunks if chunk.num_draft_tokens or chunk.slack]
        self._unsettled = {chunk.slot: chunk for chunk in chunks}
        words: Words = metadata.pack(tokens)
        own = self._stage.put(metadata.pack(self._describe(placed, len(tokens))))
        if chunks:
            self._locate(chunks, plan)
            self._draft([chunk for chunk in chunks if chunk.num_draft_tokens])
            words = self._stage.run(f"place_tokens_{len(tokens)}", words, own)
        self._inputs = (words := self._stage.put(words)), own
        return words

    def sample_inputs(self, sampled: list[batching.Sampled], rows: np.ndarray) -> list[Words]:
        """Return the samples' metadata as at their real positions, and their draft tokens."""
        if not self._unsettled:
            return [metadata.pack(rows), np.full((len(rows), self._most), NO_TOKEN, np.int32)]
        own, has_slack = rows[: len(sampled)], np.zeros(len(rows), np.int32)
        wholes = [self._unsettled.get(chunk.slot) for chunk, _ in sampled]
        has_slack[: len(own)] = [whole.slack if whole else 0 for whole in wholes]
        own["is_tentative"] = [whole.num_draft_tokens if whole else 0 for whole in wholes]
        own["depth"] = [len(chunk.token_ids) - 1 for chunk, _ in sampled]
        own["depth"] *= own["is_tentative"] > 0
        return [*self._stage.run(f"place_samples_{len(rows)}", metadata.pack(rows), has_slack)]

    def after_sampling(self) -> Callable[[int], int]:
        """Start `accept`, and return a function that waits for a slot's count."""
        inputs, chunks = self._inputs, self._unsettled.values()
        self._inputs, self._unsettled = None, {}
        if inputs is None:  # the step only drew samples that were deferred
            return lambda _: 0
        counts = self._stage.run(f"accept_{len(inputs[0])}", *inputs)
        drafting = (chunk.slot for chunk in chunks if chunk.num_draft_tokens)
        if counting := [
            slot for slot in drafting if penalties.are_used(self._slots.settings[slot])
        ]:
            is_wanted = np.zeros(self._capacity.max_num_seqs, np.int32)
            is_wanted[counting] = 1
            self._stage.target.run("count_accepted", counts, is_wanted)
        return lambda slot: int(np.asarray(counts)[slot])

    def _describe(self, placed: batching.Placed, bucket: int) -> np.ndarray:
        own = np.array([(SETTLED, DRAWN, 0, NOT_FORCED)], TOKEN).repeat(bucket)
        depths, drafts, forced, next_ids = (
            own[n] for n in ("depth", "drafts", "forced", "next_id")
        )
        counting = np.arange(self._most + 1)
        for chunk, end in zip(placed.chunks, placed.ends, strict=True):
            count = len(chunk.token_ids)
            if chunk.slot in self._unsettled:
                mine = slice(end - count, end)
                depths[mine], drafts[mine] = counting[:count], count - 1
                if self._rates is not None:
                    draw = self._rng.random()
                    forced[mine] = sum(draw < rate for rate in self._rates[: count - 1])
            elif known := count - chunk.samples:
                next_ids[end - count :][:known] = self._known(chunk.slot, chunk.start + 1, known)
        return own

    def _known(self, slot: int, start: int, count: int) -> list[int]:
        """Return ids of a sequence's first tokens. Those of images are their placeholders."""
        admission, end = self._admissions[slot], start + count
        prompt = admission.request.prompt_token_ids
        later = admission.output_token_ids[max(0, start - len(prompt)) : max(0, end - len(prompt))]
        return prompt[start:end] + later

    def _locate(self, chunks: list[Chunk], plan: StepPlan) -> None:
        size, groups = self._capacity.page_size, len(self._capacity.windows)
        count, bucket = len(chunks), bucket_for(len(chunks), self._programs.row_buckets)
        sequences = metadata.padding(SEQUENCE, bucket)
        sequences[:count] = [(chunk.slot, chunk.start, chunk.slack) for chunk in chunks]
        slots, starts = (sequences[name][:count, None] for name in ("slot", "start"))
        # Past its last place, a sequence repeats that one. Nothing that is written there is used.
        lasts = np.array([chunk.slack + chunk.num_draft_tokens for chunk in chunks])
        positions = starts + np.minimum(np.arange(2 * self._most + 1), lasts[:, None])
        pages = np.fromiter(chain.from_iterable(chunk.pages for chunk in chunks), np.int32)
        firsts = np.cumsum([0, *(len(chunk.pages) // groups for chunk in chunks[:-1])])
        rows = pages.reshape(-1, groups)[firsts[:, None] + positions // size - starts // size]

        places = np.zeros((bucket, positions.shape[1]), self._programs.place_record)
        own = places[:count]
        own["position"], own["slot_mapping"] = positions, rows * size + positions[..., None] % size
        self._slots.fill_draws(own, slots, positions + 1)
        for sources, chunk in zip(own["source"], chunks, strict=True) if plan.states else ():
            assert plan.states is not None
            source, target, snapshots = plan.states[chunk.slot]
            sources[: chunk.slack + 1] = self._state_rows[chunk.slot] if chunk.slack else source
            self._state_rows[chunk.slot] = [*(row for _, row in snapshots), target]
        words = places.view(np.int32).reshape(*places.shape, -1)
        self._stage.run(f"locate_{bucket}", metadata.pack(sequences), words)

    def _draft(self, chunks: list[Chunk]) -> None:
        if not chunks:
            return
        put, bucket = self._stage.put, bucket_for(len(chunks), self._programs.row_buckets)
        rows = put(metadata.pack(self._slots.sample_metadata([(c, 1) for c in chunks], bucket)))
        schedule = None
        if schedules := self._programs.schedules:  # one for all depths
            each = [(c.slot, c.start - 1, 1, c.slack + c.num_draft_tokens + 1) for c in chunks]
            slots, starts, counts, slack = np.array(each, np.int32).T
            schedule = put(schedules.plan(bucket, Runs(slots, starts, counts, None, slack)))
        for depth in self._depths[: max(chunk.num_draft_tokens for chunk in chunks)]:
            self._stage.run(f"draft_{bucket}", rows, depth, schedule)


class VerifyingHead(SamplingHead):
    """Samples as usual, and leaves the verdict on draft tokens to the devices."""

    def __init__(
        self,
        stage: Stage,
        slots: batching.SlotSettings,
        altered: Mapping[int, bool],
        drafter: Drafter,
    ) -> None:
        super().__init__(stage, slots, altered)
        self._drafter = drafter

    def _inputs(self, sampled: list[batching.Sampled], rows: np.ndarray, full: bool) -> list[Words]:
        return self._drafter.sample_inputs(sampled, rows)[: 1 + full]

    def _start_verifying(self) -> CountAccepted:
        accepted = self._drafter.after_sampling()
        return lambda chunk, _: accepted(chunk.slot)
