"""What a replica probably has in its prefix cache, going by the prompts that it was sent.

The engine's own keys name every page, and are too slow to make on a server's event loop. A wrong
estimate here costs only time.
"""

from collections import OrderedDict
from typing import NamedTuple

from jaxllm.types.requests import EngineRequest
from jaxllm.types.token_ids import ID_BYTES

# Blocks have this many tokens at first, and later a 16th of all that is before them. So a match
# falls short by little, and yet 128k tokens have under 128 blocks.
BLOCK_TOKENS = 16
BLOCK_GROWTH = 16


class Block(NamedTuple):
    key: int  # a hash of the adapter, the cache scope, and the tokens and images up to its end
    length: int


def blocks_of(request: EngineRequest) -> list[Block]:
    tokens, tiles = request.prompt_token_ids, request.tiles[::-1]
    blocks, key, start = [], hash((request.adapter, request.cache_scope)), 0
    # The last token is never a hit, since its logits are needed.
    while (end := start + max(BLOCK_TOKENS, start // BLOCK_GROWTH)) < len(tokens):
        while tiles and tiles[-1].start < end:
            key = hash((key, tiles.pop().key))
        key = hash((key, tokens.data[start * ID_BYTES : end * ID_BYTES]))
        blocks.append(Block(key, end - start))
        start = end
    return blocks


class PrefixIndex:
    """An LRU set of the blocks sent to one replica, of `capacity` tokens like its KV cache."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._lengths: OrderedDict[int, int] = OrderedDict()  # by key, oldest first

    def match(self, blocks: list[Block]) -> int:
        """Return how many leading tokens of a prompt's blocks are in the index."""
        found = 0
        for key, length in blocks:
            if key not in self._lengths:
                break
            found += length
        return found

    def add(self, blocks: list[Block]) -> None:
        for key, length in reversed(blocks):  # a tail is useless without its head, so it goes first
            self._room += self._lengths.pop(key, 0) - length
            self._lengths[key] = length
        while self._room < 0:
            self._room += self._lengths.popitem(last=False)[1]
