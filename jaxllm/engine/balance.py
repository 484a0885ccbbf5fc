"""Chooses the replica for each request, by load and by cached prefix."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from jaxllm.engine.prefixes import Block, PrefixIndex, blocks_of
from jaxllm.types.requests import EngineOutput, EngineRequest

# How long an answer will be is unknown. An open one weighs as much as this many prompt tokens.
SEQUENCE_TOKENS = 256
# Waiting behind a token delays one request, but computing one again also delays all that follow.
HIT_WEIGHT = 4
# A prefix draws requests to a replica only while that has fewer sequences than this many times the
# least busy one's, and a few more. Or all that share a long system prompt would go to one.
MOST_IMBALANCE = 1.25
SPARE_SEQUENCES = 4


class Load:
    """One replica's open requests. Any thread may remove from it without a lock."""

    def __init__(self) -> None:
        self.open: set[int] = set()  # request ids
        self.prefills: dict[int, int] = {}  # until a request's first output, its uncached tokens

    def update_from_output(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs:
            self.prefills.pop(output.request_id, None)
            if output.finish_reason:
                self.open.discard(output.request_id)

    def drop(self, request_ids: Iterable[int]) -> list[int]:
        """Remove these requests, and return the ids of those that were on this replica."""
        dropped = [id_ for id_ in request_ids if id_ in self.open]
        for id_ in dropped:
            self.open.discard(id_)
            self.prefills.pop(id_, None)
        return dropped


class Balancer:
    """Sends a request where the work ahead of it, less what the cache saves it, is least.

    Only one thread at a time may `place`.
    """

    def __init__(self, cache_tokens: Sequence[int]) -> None:
        """`cache_tokens` has the size of each replica's prefix cache, or 0 if it has none."""
        self.loads = [Load() for _ in cache_tokens]
        self._cache_tokens = cache_tokens
        self._indexes = [PrefixIndex(size) for size in cache_tokens]
        # Least recently chosen first, which settles ties: idle replicas' caches fill evenly.
        self._order = list(range(len(cache_tokens)))

    def place(self, requests: Iterable[EngineRequest]) -> dict[int, list[EngineRequest]]:
        """Choose a replica for each request, and return each replica's requests in order."""
        by_replica = defaultdict(list)
        backlogs = [sum(load.prefills.copy().values()) for load in self.loads]
        for _, group in groupby(requests, attrgetter("prompt_identity")):
            samples = list(group)
            blocks = blocks_of(samples[0]) if any(self._cache_tokens) else []
            for request in samples:
                by_replica[self._place(request, blocks, backlogs)].append(request)
        return by_replica

    def forget_prefixes(self, replica: int) -> None:
        self._indexes[replica] = PrefixIndex(self._cache_tokens[replica])

    def _place(self, request: EngineRequest, blocks: list[Block], backlogs: list[int]) -> int:
        usable = blocks if request.sampler.prompt_logprobs is None else []
        cached = [index.match(usable) for index in self._indexes]
        counts = [len(load.open) for load in self.loads]
        limit = MOST_IMBALANCE * min(counts) + SPARE_SEQUENCES

        def cost(replica: int) -> int:
            saved = HIT_WEIGHT * cached[replica] if counts[replica] < limit else 0
            return backlogs[replica] + SEQUENCE_TOKENS * counts[replica] - saved

        replica = min(self._order, key=cost)
        self._order.remove(replica)
        self._order.append(replica)
        self._indexes[replica].add(blocks)
        load, uncached = self.loads[replica], len(request.prompt_token_ids) - cached[replica]
        load.open.add(request.id)
        load.prefills[request.id] = uncached
        backlogs[replica] += uncached
        return replica
