"""What the indexer is given, and the scratch memory that it takes on a GPU."""

from typing import NamedTuple

import jax

from pallas_kernels.attention.tiles import next_power_of_2

MAX_SCORE_BYTES = 1 << 30  # a step with more scores takes its tokens in several passes


class Projected(NamedTuple):
    """The outputs of the indexer's linear layers."""

    queries: jax.Array  # [tokens, heads * dim]
    keys: jax.Array  # [tokens, dim]
    weights: jax.Array  # float32 [tokens, heads]


class IndexerShape(NamedTuple):
    heads: int
    dim: int
    rotary: int  # the start of each query and key, which turns
    interleaved: bool
    top_k: int

    @property
    def lanes(self) -> int:
        """How many scores the selection holds in registers."""
        return 2 * next_power_of_2(max(16, self.top_k))

    def scratch_shape(self, tokens: int, max_length: int) -> tuple[int, int]:
        """Returns the tokens of a pass, and the words of each: candidates, scores and a bitmap."""
        sections = self.lanes, max_length, -(-max_length // 32)
        words = sum(size + -size % 16 for size in sections)
        passes = -(-tokens // max(1, MAX_SCORE_BYTES // (4 * words)))
        return -(-tokens // passes), words
