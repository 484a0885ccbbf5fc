"""The twins of attention and its variants."""

import numpy as np

from jaxllm.config import layers as specs
from jaxllm.verify.reference.functions import attend, rotate, sigmoid
from jaxllm.verify.reference.layers import Batch, RMSNorm, Text, Twin


class Attention(Twin[specs.Attention]):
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
        y = self.linear("o_proj", self.heads(norm(x) if norm else x, batch), batch)
        return self.add_residual(y, post_norm, residual), state

    def heads(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        """Return the input of `o_proj`."""
        return self.attend_all(self.project(x, batch), batch)

    def attend_all(self, projected: list[np.ndarray], batch: Batch) -> np.ndarray:
        """Attend within each text, from what `project` returned."""
        weights, spec = self.weights, self.spec
        queries, *others = (y.reshape(*y.shape[:2], -1, spec.head_dim) for y in projected)
        keys, values = self.cached(others, batch)
        queries = self._rotated(queries, "q_norm", batch) * spec.scale
        if temperature := spec.temperature:
            periods = (batch.positions[:, None, None] + temperature.first) // temperature.period
            queries *= 1 + temperature.scale * np.log(1 + periods)
        each = [
            self.attend(queries[:, rows], keys[:, rows], values[:, rows], self._mask(text))
            for text, rows in zip(batch.texts, batch.rows, strict=True)
        ]
        return weights.round(np.concatenate(each, axis=1))

    def cached(self, projected: list[np.ndarray], batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and values as the cache holds them: [lanes, tokens, heads, head_dim]."""
        keys, values = self._rotated(projected[0], "k_norm", batch), projected[1]
        self.weights.through_cache(self.module, keys, values)
        if self.module in batch.kept:
            batch.kept[self.module] = keys, values
        return keys, values

    def project(self, x: np.ndarray, batch: Batch) -> list[np.ndarray]:
        """Return the queries, the keys and the values, each [lanes, tokens, heads * head_dim]."""
        spec = self.spec
        if spec.stored_fused:
            ends = spec.head_dim * np.cumsum([spec.num_heads, spec.num_kv_heads])
            return np.split(self.linear("qkv_proj", x, batch), ends, axis=-1)
        return [self.linear(f"{name}_proj", x, batch) for name in "qkv"]

    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Attend within one text, from [lanes, tokens, heads, head_dim]."""
        return attend(q, k, v, self.weights.map, mask)

    def _rotated(self, heads: np.ndarray, norm: str, batch: Batch) -> np.ndarray:
        spec = self.spec
        if spec.qk_norm:
            heads = RMSNorm(self.weights, f"{self.module}.{norm}", spec.qk_norm)(heads)
        if rope := spec.rope:
            angles = batch.rope_positions.astype("f4") * np.array(rope.frequencies, "f4")
            turned, rest = np.split(heads, [2 * len(rope.frequencies)], axis=-1)
            turned = rope.magnitude * rotate(turned, angles, interleaved=rope.interleaved)
            heads = np.concatenate([turned, rest], axis=-1)
        if spec.unit_norm_eps:
            return self.weights.rms_norm(None, heads, spec.unit_norm_eps)
        return self.weights.round(heads)

    def _mask(self, text: Text) -> np.ndarray:
        """Return which keys each query sees: bool [queries, keys]."""
        key = np.arange(len(text.token_ids))
        query, vision = key[:, None], self.weights.stored.model.vision
        visible = key <= query
        if vision and vision.sees_ahead(is_local=bool(self.spec.window)):
            for tile in text.tiles:
                own = slice(tile.start, tile.end)
                visible[own, own] = True
        if window := self.spec.window:
            size = window.size
            visible &= key // size == query // size if window.chunked else key > query - size
        return visible


class FullNormAttention(Attention):
    spec: specs.FullNormAttention

    def project(self, x: np.ndarray, batch: Batch) -> list[np.ndarray]:
        queries, keys, values = super().project(x, batch)
        q_norm, k_norm = (
            RMSNorm(self.weights, f"{self.module}.{name}_norm", self.spec.full_norm)
            for name in "qk"
        )
        return [q_norm(queries), k_norm(keys), values]


class SinkAttention(Attention):
    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return attend(q, k, v, self.weights.map, mask, self.weights.read(f"{self.module}.sinks"))


class GatedAttention(Attention):
    def heads(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        both, keys, values = self.project(x, batch)
        by_head = both.reshape(*x.shape[:2], -1, 2, self.spec.head_dim)
        queries, gates = (by_head[..., half, :].reshape(*x.shape[:2], -1) for half in (0, 1))
        return self.weights.round(self.attend_all([queries, keys, values], batch) * sigmoid(gates))


class NormedValueAttention(Attention):
    spec: specs.NormedValueAttention

    def project(self, x: np.ndarray, batch: Batch) -> list[np.ndarray]:
        names = "qkk" if self.spec.values_from_keys else "qkv"
        return [self.linear(f"{name}_proj", x, batch) for name in names]

    def cached(self, projected: list[np.ndarray], batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        assert self.spec.qk_norm is not None
        values = self.weights.rms_norm(None, projected[1], self.spec.qk_norm.eps)
        return super().cached([projected[0], values], batch)


class SharedKVAttention(Attention):
    spec: specs.SharedKVAttention

    def project(self, x: np.ndarray, batch: Batch) -> list[np.ndarray]:
        return [self.linear("q_proj", x, batch)]

    def cached(self, projected: list[np.ndarray], batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        kept = batch.kept[f"model.layers.{self.spec.source}.self_attn"]
        assert kept is not None
        return kept
