"""The layer specs of multi-head latent attention (MLA), dense and sparse."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxllm.config.layers import Mixer, PagedKV, Projection, RMSNorm, Rope


@dataclass(frozen=True)
class PagedLatent(PagedKV):
    """Pages in which one entry is both a token's key and its value. Every device has them all."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """Causal attention whose keys and values are projections of one latent for each token.

    Each head's key also ends with a rotary part that all heads share. Only those two are cached.
    """

    rope: Rope
    num_heads: int
    rank: int  # of the latent
    query_rank: int | None  # of the queries' own latent. With None, `q_proj` makes them at once.
    key_dim: int  # of a query or a key, before its rotary part
    value_dim: int
    scale: float  # of the scores
    norm: RMSNorm  # on each latent
    bias: bool = False  # on the projections into the latents, and on `o_proj`

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def state(self) -> PagedKV:
        return PagedLatent(1, self.rank + self.rotary_dim, None)

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        heads, rotary = self.num_heads, self.rotary_dim
        if self.query_rank is None:
            yield Projection("q_proj", hidden_size, heads * (self.key_dim + rotary))
        else:
            yield Projection("q_a_proj", hidden_size, self.query_rank)
            yield Projection("q_b_proj", self.query_rank, heads * (self.key_dim + rotary))
        yield Projection("kv_a_proj_with_mqa", hidden_size, self.rank + rotary)
        yield Projection("kv_b_proj", self.rank, heads * (self.key_dim + self.value_dim))
        yield Projection("o_proj", heads * self.value_dim, hidden_size)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Scores earlier tokens by the sum, over its heads, of weight * ReLU(query . key)."""

    num_heads: int
    head_dim: int  # its start is rotated, at the layer's frequencies
    top_k: int
    interleaved: bool  # as in `Rope`
    eps: float  # of the LayerNorm on its key


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(LatentAttention):
    """Latent attention to only those tokens that an indexer scores highest."""

    query_rank: int
    indexer: Indexer

    @property
    def state(self) -> PagedKV:
        return PagedLatent(1, super().state.head_dim + self.indexer.head_dim, None)

    def projections(self, hidden_size: int) -> Iterator[Projection]:
        """Yield all but the indexer's `weights_proj`, which is tiny and acts as a router."""
        yield from super().projections(hidden_size)
        heads, dim = self.indexer.num_heads, self.indexer.head_dim
        yield Projection("indexer.wq_b", self.query_rank, heads * dim)
        yield Projection("indexer.wk", hidden_size, dim)
