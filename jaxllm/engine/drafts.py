"""Adds a proposer's draft tokens to a step, and counts how many are accepted."""

from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.engine.open_step import OpenStep
from jaxllm.speculation import create_proposer
from jaxllm.types.requests import EngineRequest
from jaxllm.types.step import Capacity


class DraftScheduler:
    """Gives draft tokens only the token budget and the pages that nothing else needs."""

    def __init__(self, capacity: Capacity, kv_cache: KVCacheManager) -> None:
        self._proposer = create_proposer(capacity)
        self._max_tokens = capacity.speculation.max_draft_tokens if capacity.speculation else 0
        self._kv_cache, self._page_size = kv_cache, capacity.page_size
        self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0

    def add_to(self, step: OpenStep, num_running: int) -> None:
        """Extend the decoding chunks of a step that is otherwise complete."""
        if self._proposer is None or step.short_of_pages:
            return
        kept_free = num_running * self._page_size  # a row for each sequence to go on with
        for run, chunk in zip(step.runs, step.plan.chunks, strict=True):
            sequence, start = run.sequence, run.num_scheduled
            if not chunk.samples or chunk.start < sequence.prompt_length:
                continue
            room = max(self._kv_cache.reach(run) - kept_free, start + -start % self._page_size)
            limit = min(self._max_tokens, step.budget, min(room, sequence.max_computed) - start)
            if limit < 1 or not _can_verify(sequence.request):
                continue
            if drafts := self._proposer.propose(sequence, limit):
                chunk.pages += self._kv_cache.grow_to(run, start + len(drafts))
                chunk.token_ids += drafts
                chunk.num_draft_tokens = len(drafts)
                step.budget -= len(drafts)

    def count(self, proposed: int, accepted: int) -> None:
        """Add one verified chunk to the statistics."""
        self.num_drafts += 1
        self.num_draft_tokens += proposed
        self.num_accepted_tokens += accepted


def _can_verify(request: EngineRequest) -> bool:
    """Return False under a grammar or a penalty: those depend on tokens that the step samples."""
    sampler = request.sampler
    penalised = sampler.presence_penalty or sampler.frequency_penalty
    return not (request.constraint or penalised or sampler.repetition_penalty != 1)
