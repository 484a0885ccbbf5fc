"""Fills a plan's guesses from a smaller model on the same devices.

It draws with the main model's random keys, so the two agree wherever their distributions nearly do.
Nothing that it gets wrong can alter an answer. It is given no adapter and no image, and it keeps
its keys and values in a cache of its own, under the page numbers of the first group of layers.
"""

from msgspec.structs import replace

from jaxllm.config.model import ModelConfig
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import (
    LAST_SAMPLED,
    Admission,
    Capacity,
    Chunk,
    Executor,
    StepPlan,
    StepResult,
)


class Drafter:
    def __init__(self, executor: Executor, capacity: Capacity, vocab_size: int) -> None:
        """The capacity and the vocabulary are the main model's."""
        self._executor, self._vocab_size = executor, vocab_size
        self._groups, self._page_size = len(capacity.windows), capacity.page_size

    def fill(self, plan: StepPlan) -> list[Chunk]:
        """The plan's chunks with their guesses, for which it waits."""
        chunks = [chunk for chunk in plan.chunks if chunk.token_ids]
        known = StepPlan([*map(self._admission, plan.admissions)], [*map(self._known, chunks)])
        reads = [self._executor.dispatch(known)]
        # Each guess is fed back on the devices. So is the last, or the cache would have a hole.
        for count in range(1, max((chunk.guesses for chunk in chunks), default=0) + 1):
            fed = [self._fed_back(chunk, count) for chunk in chunks if chunk.guesses >= count]
            reads.append(self._executor.dispatch(StepPlan([], fed)))
        results = [read() for read in reads[:-1]]
        return [self._filled(chunk, results) if chunk.guesses else chunk for chunk in plan.chunks]

    def _admission(self, admission: Admission) -> Admission:
        request = admission.request
        sampler = replace(request.sampler, logprobs=None, logit_bias={}, min_tokens=0)
        sampler = replace(sampler, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
        plain = replace(request, sampler=sampler, adapter=None)
        return Admission(admission.slot, plain, [], admission.cached_pages[:: self._groups])

    def _known(self, chunk: Chunk) -> Chunk:
        token_ids = chunk.token_ids[: len(chunk.token_ids) - chunk.guesses]
        pages = chunk.pages[:: self._groups][: self._row(chunk, len(token_ids) - 1) + 1]
        return Chunk(chunk.slot, chunk.start, token_ids, pages, chunk.guesses > 0)

    def _fed_back(self, chunk: Chunk, count: int) -> Chunk:
        offset = len(chunk.token_ids) - chunk.guesses - 1 + count
        page = chunk.pages[self._row(chunk, offset) * self._groups]
        samples = count < chunk.guesses
        return Chunk(chunk.slot, chunk.start + offset, [LAST_SAMPLED], [page], samples)

    def _row(self, chunk: Chunk, offset: int) -> int:
        return (chunk.start + offset) // self._page_size - chunk.start // self._page_size

    def _filled(self, chunk: Chunk, results: list[StepResult]) -> Chunk:
        drawn = [result.token_ids[chunk.slot] for result in results[: chunk.guesses]]
        guesses = [token if 0 <= token < self._vocab_size else 0 for token in drawn]
        return replace(chunk, token_ids=chunk.token_ids[: -chunk.guesses] + guesses)


def draft_layout(model: ModelConfig, main: Layout) -> Layout:
    return Layout(model, main.mesh, main.dtype, main.gpu)


def draft_capacity(main: Capacity) -> Capacity:
    return replace(
        main,
        max_loras=0,
        windows=(None,),
        tiles=None,
        speculation=None,
        packed_weights=False,
        tail_pages=0,
    )
