"""Chunked prefill: where a sequence's chunk starts after a cache hit, and where it ends."""

from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.engine.open_step import OpenStep
from jaxllm.engine.padding import edge_below, is_worth_cutting
from jaxllm.engine.sequence import Run, Sequence
from jaxllm.engine.tail import TailPolicy
from jaxllm.engine.tiles import TileCache
from jaxllm.types.step import Capacity, Chunk


class PrefillChunker:
    """Cuts the tokens that the host knows into chunks. The scheduler decides whose turn it is.

    A chunk is limited by the step's token budget, the free pages, image tiles and padding. A decode
    whose token comes back through the host is a chunk of one known token.
    """

    def __init__(
        self,
        capacity: Capacity,
        kv_cache: KVCacheManager,
        tiles: TileCache,
        tail: TailPolicy,
        *,
        prefix_caching: bool,
    ) -> None:
        self._capacity, self._page_size = capacity, capacity.page_size
        self._kv_cache, self._tiles, self._tail = kv_cache, tiles, tail
        self._prefix_caching = prefix_caching

    def cached_prefix(self, sequence: Sequence, rows: int) -> list[int]:
        """Return a cache hit of at most `rows` rows, which splits no tile that must stay whole."""
        while True:
            cached = self._kv_cache.find(sequence, rows)
            found = len(cached) // len(self._capacity.windows)
            if (rows := self.rows_before_tile(sequence, found)) == found:
                return cached

    def rows_before_tile(self, sequence: Sequence, rows: int) -> int:
        """Return `rows`, or fewer if they end within a tile that must stay whole."""
        return self._tiles.whole_around(sequence, rows * self._page_size).start // self._page_size

    def chunk_end(self, sequence: Sequence, start: int, step: OpenStep) -> int:
        """Return where a chunk from `start` would end if there were enough pages."""
        if self._capacity.whole_prompts:
            return sequence.length if sequence.length <= step.budget else start
        fair = max(start + step.chunk_limit(start), self._tiles.whole_around(sequence, start).stop)
        end = min(sequence.length, start + step.budget, fair)
        return self._tiles.reach(sequence, start, end, step.tiles)

    def add_chunk(self, run: Run, step: OpenStep, *, is_last: bool) -> None:
        """Add as many of the run's known tokens as fit. `is_last` says that no chunk follows."""
        sequence, start = run.sequence, run.num_scheduled
        wanted = self.chunk_end(sequence, start, step)
        if wanted == sequence.length and is_last:
            wanted = self._end_with_least_padding(run, step)
        if self._kv_cache.reach(run) < wanted:
            self._tail.evict_packed()
        end = min(wanted, self._tiles.whole_around(sequence, self._kv_cache.reach(run)).start)
        step.short_of_pages |= end < wanted
        if end > start:
            step.include(run, self._build_chunk(run, end, step))
        if end == wanted < sequence.length:  # cut short, so no later prompt may start
            step.budget = 0

    def _end_with_least_padding(self, run: Run, step: OpenStep) -> int:
        """Return where a step's last chunk ends: at a bucket, if the rest is cheaper later."""
        sequence, start, costs = run.sequence, run.num_scheduled, self._capacity.step_costs
        if costs is None:
            return sequence.length
        size = step.spent + sequence.length - start
        if not 0 < (room := edge_below(costs, size) - step.spent) < sequence.length - start:
            return sequence.length
        end = self._tiles.whole_around(sequence, start + room).start
        decodes = 0  # a pipeline gives them steps of their own, and a cut costs their draft tokens
        if self._capacity.feeds_back_on_devices:
            decodes = sum(each.num_scheduled < each.sequence.max_computed for each in step.runs)
        is_cheaper = is_worth_cutting(costs, size, sequence.length - end, end, decodes)
        return end if end > start and is_cheaper else sequence.length

    def _build_chunk(self, run: Run, end: int, step: OpenStep) -> Chunk:
        sequence, size = run.sequence, self._page_size
        start = run.num_scheduled
        pages = self._kv_cache.extend(run, end)
        chunk = Chunk(run.slot, start, sequence.tokens(start, end), pages, end == sequence.length)
        self._tiles.feed(sequence, chunk, step.tiles)
        if sequence.lacks_prompt_logprobs:
            chunk.targets = sequence.tokens(start + 1, end + 1) or None
        step.to_slide.append(run)
        if self._prefix_caching and start // size < end // size:
            step.to_cache.append(run)
            step.filled_keys.update(sequence.page_keys(start // size, end // size))
        return chunk
