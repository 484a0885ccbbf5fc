"""Adds a proposer's draft tokens to a step, and counts how many are accepted."""

from jaxllm.engine.draft_length import DraftLength
from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.engine.open_step import OpenStep
from jaxllm.engine.recurrent import RecurrentStates
from jaxllm.engine.sequence import Run
from jaxllm.speculation import create_proposer
from jaxllm.types.requests import EngineRequest
from jaxllm.types.step import LAST_SAMPLED, Capacity, Chunk


class DraftScheduler:
    """Gives draft tokens only the budget, the pages and the states that nothing else needs."""

    def __init__(
        self, capacity: Capacity, kv_cache: KVCacheManager, states: RecurrentStates | None
    ) -> None:
        self._proposer = create_proposer(capacity)
        self._max_tokens = capacity.speculation.max_draft_tokens if capacity.speculation else 0
        self._kv_cache, self._states, self._page_size = kv_cache, states, capacity.page_size
        self._on_devices, self._length = capacity.drafts_on_devices, None
        if capacity.speculation and capacity.speculation.costs and capacity.step_costs:
            costs = capacity.step_costs, capacity.speculation.costs
            self._length = DraftLength(*costs, self._max_tokens)
        self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0

    def decode_with_slack(self, run: Run, step: OpenStep) -> None:
        """Add a decode after draft tokens in flight. Without room for them all, it skips a step."""
        end = run.num_scheduled + run.slack + 1
        if end > min(run.sequence.max_computed, self._kv_cache.reach(run)):
            return
        if self._states and not self._states.reserve_for_slack(run):
            return
        pages = self._kv_cache.extend(run, end)
        step.to_slide.append(run)
        step.include(
            run, Chunk(run.slot, run.num_scheduled, [LAST_SAMPLED], pages, True, slack=run.slack)
        )

    def add_to(self, step: OpenStep, num_running: int) -> None:
        """Extend the decoding chunks of a step that is otherwise complete."""
        if self._proposer is None or step.short_of_pages:
            return
        decodes = [
            (run, chunk)
            for run, chunk in zip(step.runs, step.plan.chunks, strict=True)
            if chunk.samples and chunk.start >= run.sequence.prompt_length
        ]
        able = [(run, chunk) for run, chunk in decodes if self._can_draft(run, chunk)]
        most = self._max_tokens
        if self._length and able:
            most = self._length.choose(len(decodes), len(able), sum(c.start for _, c in decodes))
        kept_free = num_running * self._page_size  # a row for each sequence to go on with
        for run, chunk in able if most else ():
            sequence, start = run.sequence, run.num_scheduled + run.slack
            room = max(self._kv_cache.reach(run) - kept_free, start + -start % self._page_size)
            limit = min(most, step.budget, min(room, sequence.max_computed) - start)
            if self._states:
                limit = min(limit, self._states.room_for_drafts(run))
            if limit > 0 and (drafts := self._proposer.propose(sequence, limit)):
                chunk.pages = chunk.pages + self._kv_cache.grow_to(run, start + len(drafts))
                chunk.token_ids = chunk.token_ids + drafts
                chunk.num_draft_tokens = len(drafts)
                step.budget -= len(drafts)
                run.slack += len(drafts) * self._on_devices
                if self._states:
                    self._states.reserve_for_drafts(run, len(drafts))

    def count(self, proposed: int, accepted: int) -> None:
        """Add one verified chunk to the statistics."""
        self.num_drafts += 1
        self.num_draft_tokens += proposed
        self.num_accepted_tokens += accepted
        if self._length:
            self._length.observe(proposed, accepted)

    def _can_draft(self, run: Run, chunk: Chunk) -> bool:
        # A grammar's masks and, unless the devices count them, penalties follow from each token.
        request = run.sequence.request
        if request.needs_masks or (_has_penalty(request) and not self._on_devices):
            return False
        # A head drafts from what the run's last sample left, and states are kept for each token.
        if self._on_devices or self._states:
            return len(chunk.token_ids) == 1 and run.num_samples > 1
        return True


def _has_penalty(request: EngineRequest) -> bool:
    sampler = request.sampler
    return bool(
        sampler.presence_penalty or sampler.frequency_penalty or sampler.repetition_penalty != 1
    )
