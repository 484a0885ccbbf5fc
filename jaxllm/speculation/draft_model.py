"""Proposes the tokens that a smaller model on the same devices samples.

It samples with the target model's random keys, so the two agree wherever their distributions nearly
do. Nothing that it gets wrong can alter an answer. It is given no adapter and no image, and it has
a KV cache of its own, under the page numbers of the target's first group of layers.
"""

from typing import NamedTuple

from msgspec.structs import replace

from jaxllm.speculation.proposer import TokenHistory
from jaxllm.types.step import LAST_SAMPLED, Admission, Capacity, Chunk, Executor, StepPlan


class DraftModel(NamedTuple):
    executor: Executor
    target_vocab_size: int


class DraftModelProposer:
    """Runs the draft model once for each draft token. `capacity` is the target model's."""

    def __init__(self, capacity: Capacity, draft: DraftModel | None) -> None:
        self._draft = draft
        self._groups, self._page_size = len(capacity.windows), capacity.page_size

    def propose(self, sequence: TokenHistory, limit: int) -> list[int]:
        return [0] * limit

    def fill(self, plan: StepPlan) -> list[Chunk]:
        """Run the draft model over the plan's tokens, and wait for its draft tokens."""
        assert self._draft is not None
        executor, vocab_size = self._draft
        chunks = [chunk for chunk in plan.chunks if chunk.token_ids]
        known = StepPlan([*map(self._admission, plan.admissions)], [*map(self._known, chunks)])
        reads = [executor.dispatch(known)]
        # Each token is fed back on the devices. So is the last, or the cache would have a hole.
        for count in range(1, max((chunk.num_draft_tokens for chunk in chunks), default=0) + 1):
            fed = [self._fed_back(each, count) for each in chunks if each.num_draft_tokens >= count]
            reads.append(executor.dispatch(StepPlan([], fed)))
        results = [read() for read in reads[:-1]]

        def filled(chunk: Chunk) -> Chunk:
            drawn = [result.token_ids[chunk.slot] for result in results[: chunk.num_draft_tokens]]
            drafts = [token if 0 <= token < vocab_size else 0 for token in drawn]
            return replace(chunk, token_ids=chunk.token_ids[: -len(drafts)] + drafts)

        return [filled(chunk) if chunk.num_draft_tokens else chunk for chunk in plan.chunks]

    def _admission(self, admission: Admission) -> Admission:
        request = admission.request
        sampler = replace(request.sampler, logprobs=None, logit_bias={}, min_tokens=0)
        sampler = replace(sampler, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
        plain = replace(request, sampler=sampler, adapter=None)
        return Admission(admission.slot, plain, [], admission.cached_pages[:: self._groups])

    def _known(self, chunk: Chunk) -> Chunk:
        token_ids = chunk.token_ids[: len(chunk.token_ids) - chunk.num_draft_tokens]
        pages = chunk.pages[:: self._groups][: self._row(chunk, len(token_ids) - 1) + 1]
        return Chunk(chunk.slot, chunk.start, token_ids, pages, chunk.num_draft_tokens > 0)

    def _fed_back(self, chunk: Chunk, count: int) -> Chunk:
        offset = len(chunk.token_ids) - chunk.num_draft_tokens - 1 + count
        page = chunk.pages[self._row(chunk, offset) * self._groups]
        samples = count < chunk.num_draft_tokens
        return Chunk(chunk.slot, chunk.start + offset, [LAST_SAMPLED], [page], samples)

    def _row(self, chunk: Chunk, offset: int) -> int:
        return (chunk.start + offset) // self._page_size - chunk.start // self._page_size
