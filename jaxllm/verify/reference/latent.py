"""The NumPy twins of latent attention. They expand every key and value, and absorb nothing."""

import numpy as np

from jaxllm.config import latent as specs
from jaxllm.verify.reference.functions import rotate, softmax
from jaxllm.verify.reference.layers import Batch, RMSNorm, Twin
from jaxllm.verify.reference.rounding import to_fp8

# Two keys are tied if their scores are within twice this many times what rounding moves one by.
TIE = 3.0


class LatentAttention(Twin[specs.LatentAttention]):
    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        state: None,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
    ) -> tuple[np.ndarray, None]:
        weights, spec, x = self.weights, self.spec, norm(x) if norm else x
        source = (
            x if spec.query_rank is None else self._normed("q", self.linear("q_a_proj", x, batch))
        )
        queries = self.linear("q_proj" if spec.query_rank is None else "q_b_proj", source, batch)
        plain, turning = np.split(self._heads(queries), [spec.key_dim], axis=-1)
        queries = np.concatenate([plain, self.turned(turning, batch, spec.rope.interleaved)], -1)

        latents, rotary = np.split(self.linear("kv_a_proj_with_mqa", x, batch), [spec.rank], -1)
        latents = self._normed("kv", latents)
        rotary = self.turned(rotary[:, :, None], batch, spec.rope.interleaved)
        if weights.stored.model.fp8_cache:
            scale, _ = weights.stored.cache_scales[f"{self.module}.cache_scales"]
            latents[1:], rotary[1:] = to_fp8(latents[1:], scale), to_fp8(rotary[1:], scale)
        both = self._heads(self.linear("kv_b_proj", latents, batch))
        keys, values = np.split(both, [spec.key_dim], axis=-1)
        keys = np.concatenate([keys, rotary.repeat(spec.num_heads, axis=2)], axis=-1)

        heads = np.empty_like(values)
        for rows, visible in zip(batch.rows, self.masks(x, source, batch), strict=True):
            for head in range(spec.num_heads):
                own = np.s_[:, rows, head]
                scores = spec.scale * queries[own] @ keys[own].swapaxes(1, 2)
                heads[own] = softmax(np.where(visible, scores, -np.inf)) @ values[own]
        y = self.linear("o_proj", weights.round(heads.reshape(*x.shape[:2], -1)), batch)
        return self.add_residual(y, post_norm, residual), state

    def masks(self, x: np.ndarray, query_latents: np.ndarray, batch: Batch) -> list[np.ndarray]:
        """Return which keys each query of each text sees: bool [..., queries, keys]."""
        return [np.tri(len(text.token_ids), dtype=bool) for text in batch.texts]

    def turned(self, heads: np.ndarray, batch: Batch, interleaved: bool) -> np.ndarray:
        """Rotate the start of each of heads [lanes, tokens, heads, dim]."""
        rope = self.spec.rope
        angles = np.outer(batch.positions.astype("f4"), np.array(rope.frequencies, "f4"))
        start, rest = np.split(heads, [self.spec.rotary_dim], axis=-1)
        start = rope.magnitude * rotate(start, angles, interleaved=interleaved)
        return self.weights.round(np.concatenate([start, rest], axis=-1))

    def _normed(self, kind: str, latents: np.ndarray) -> np.ndarray:
        return RMSNorm(self.weights, f"{self.module}.{kind}_a_layernorm", self.spec.norm)(latents)

    def _heads(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[:2], self.spec.num_heads, -1)


class SparseLatentAttention(LatentAttention):
    spec: specs.SparseLatentAttention

    def masks(self, x: np.ndarray, query_latents: np.ndarray, batch: Batch) -> list[np.ndarray]:
        indexer = self.spec.indexer
        queries = self.linear("indexer.wq_b", query_latents, batch)
        queries = queries.reshape(*x.shape[:2], indexer.num_heads, -1)
        queries = self.turned(queries, batch, indexer.interleaved)
        keys = self.linear("indexer.wk", x, batch)
        keys = (keys - keys.mean(-1, keepdims=True)) / np.sqrt(
            keys.var(-1, keepdims=True) + indexer.eps
        )
        gain, bias = (
            self.weights.read(f"{self.module}.indexer.k_norm.{n}") for n in ("weight", "bias")
        )
        keys = self.turned((keys * gain + bias)[:, :, None], batch, indexer.interleaved)[:, :, 0]
        if self.weights.stored.model.fp8_cache:
            keys[1:] = to_fp8(keys[1:], 1.0)
        head_weights = self.linear("indexer.weights_proj", x, batch)

        def scores(rows: slice, head: int) -> np.ndarray:
            products = queries[:, rows, head] @ keys[:, rows].swapaxes(1, 2)
            return head_weights[:, rows, head, None] * products.clip(0)

        heads = range(indexer.num_heads)
        totals = (np.add.reduce([scores(rows, head) for head in heads]) for rows in batch.rows)
        return [_choose(each, indexer.top_k) for each in totals]


def _choose(scores: np.ndarray, top_k: int) -> np.ndarray:
    """Return each query's best earlier keys, from scores [lanes, queries, keys].

    A sound deployment may settle a tie either way. So the lane that measures the noise of rounding
    settles each against the exact lane.
    """
    causal = np.tri(scores.shape[1], dtype=bool)

    def best(scores: np.ndarray) -> np.ndarray:
        order = np.argsort(np.where(causal, -scores, np.inf), kind="stable")
        return causal & (np.argsort(order) < top_k)

    chosen = best(scores)
    moved = np.sqrt(np.mean((scores[1] - scores[0]) ** 2, axis=1, keepdims=True, where=causal))
    chosen[1] = best(scores[0] + TIE * np.where(chosen[0], -moved, moved))
    return chosen
