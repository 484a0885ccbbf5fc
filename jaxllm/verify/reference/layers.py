"""The NumPy twin of each layer in `config.layers`. `x` is [lanes, tokens, hidden]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxllm.config import layers as specs
from jaxllm.types.requests import Tile
from jaxllm.verify.reference import delta_rule, experts
from jaxllm.verify.reference.functions import attend, gated, rotate, sigmoid, silu
from jaxllm.verify.reference.weights import Weights


class Text(NamedTuple):
    token_ids: Sequence[int]
    adapter: str = ""
    tiles: Sequence[Tile] = ()


class Batch(NamedTuple):
    """Whole texts, end to end, so that no layer needs any state."""

    texts: Sequence[Text]
    rows: list[slice]  # of each text
    positions: np.ndarray  # [tokens]
    rope_positions: np.ndarray  # [tokens, 1], or under M-RoPE one for each pair of a head
    adapters: np.ndarray  # [tokens]: each one's adapter, by name
    hint: np.ndarray  # [tokens, hidden]: the deployment's output, which settles a router's ties
    experts_reached: list[float]  # each router appends the fraction of its experts that it chose
    # By an attention layer's name: its keys and values, if it has an entry for a later one to read.
    kept: dict[str, tuple[np.ndarray, np.ndarray] | None]
    layer_input: np.ndarray | None  # [lanes, tokens, width]


@dataclass(frozen=True)
class Twin[Spec]:
    weights: Weights
    module: str  # its canonical name
    spec: Spec

    def linear(self, name: str, x: np.ndarray, batch: Batch) -> np.ndarray:
        return self.weights.linear(f"{self.module}.{name}", x, batch.adapters)

    def add_residual(
        self, y: np.ndarray, post_norm: "RMSNorm | None", residual: np.ndarray | None
    ) -> np.ndarray:
        y = self.weights.stored.model.residual_scale * (post_norm(y) if post_norm else y)
        return self.weights.round(y if residual is None else residual + y)


class RMSNorm(Twin[specs.RMSNorm]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.rms_norm(self.module, x, self.spec.eps, self.spec.offset)


class Scale(Twin[specs.Scale]):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights.round(x * self.weights.read(f"{self.module}.weight"))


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


class GatedDeltaNet(Twin[specs.GatedDeltaNet]):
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
        weights, spec = self.weights, self.spec
        qkv, z, b, a = self._project(norm(x) if norm else x, batch)
        taps, log_rates, biases = (
            weights.read(f"{self.module}.{name}") for name in ("conv1d.weight", "A_log", "dt_bias")
        )
        decays = np.exp(-np.exp(log_rates) * np.logaddexp(0, a + biases))
        each = []
        for rows in batch.rows:
            mixed = weights.round(silu(delta_rule.convolve(qkv[:, rows], taps)))
            gates = sigmoid(b[:, rows]), decays[:, rows]
            each.append(delta_rule.recur(mixed, *gates, spec, weights.round))
        heads = RMSNorm(weights, f"{self.module}.norm", spec.norm)(np.concatenate(each, axis=1))
        y = self.linear("out_proj", weights.round(heads.reshape(z.shape) * silu(z)), batch)
        return self.add_residual(y, post_norm, residual), state

    def _project(self, x: np.ndarray, batch: Batch) -> list[np.ndarray]:
        """Return q, k and v side by side, then z, b and a. Each is [lanes, tokens, width]."""
        spec = self.spec
        if not spec.stored_by_head:
            return [self.linear(f"in_proj_{name}", x, batch) for name in ("qkv", "z", "b", "a")]

        def parts(name: str, widths: list[int]) -> list[np.ndarray]:
            by_head = self.linear(name, x, batch).reshape(*x.shape[:2], spec.key_heads, -1)
            each = np.split(by_head, np.cumsum(widths)[:-1], axis=-1)
            return [part.reshape(*x.shape[:2], -1) for part in each]

        group = spec.value_heads // spec.key_heads
        *qkv, z = parts("in_proj_qkvz", [spec.key_dim] * 2 + [group * spec.value_dim] * 2)
        return [np.concatenate(qkv, axis=-1), z, *parts("in_proj_ba", [group] * 2)]


class MLP(Twin[specs.MLP]):
    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        y = self.branch(norm(x) if norm else x, batch.adapters)
        return self.add_residual(y, post_norm, residual)

    def branch(self, x: np.ndarray, adapters: np.ndarray, expert: int | None = None) -> np.ndarray:
        def linear(name: str, x: np.ndarray) -> np.ndarray:
            return self.weights.linear(f"{self.module}.{name}_proj", x, adapters, expert)

        if self.spec.activation == "relu2":
            return linear("down", self.weights.round(np.maximum(linear("up", x), 0) ** 2))
        if self.spec.stored_fused:
            gate, up = np.split(linear("gate_up", x), 2, axis=-1)
        else:
            gate, up = linear("gate", x), linear("up", x)
        return linear("down", self.weights.round(gated(gate, up, self.spec.activation)))


class MoE(Twin[specs.MoE]):
    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        hint = np.full_like(x, np.nan)  # which leaves ties as they fall here
        if residual is not None and post_norm is None:
            hint = (batch.hint - residual) / self.weights.stored.model.residual_scale
        y = self.branch(norm(x) if norm else x, batch, hint)
        return self.add_residual(y, post_norm, residual)

    def branch(self, x: np.ndarray, batch: Batch, hint: np.ndarray) -> np.ndarray:
        """Return what the layer adds. `hint` is what it added elsewhere, to settle ties."""

        def distances(at: tuple[int, ...], sums: np.ndarray) -> np.ndarray:
            return np.linalg.norm(sums - hint[at], axis=1)

        return self.mixture(x, self.linear("router", x, batch), batch, distances)

    def shared(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        """Return what the shared expert adds."""
        if (spec := self.spec.shared_expert) is None:
            return 0 * x
        return MLP(self.weights, f"{self.module}.shared_expert", spec).branch(x, batch.adapters)

    def mixture(
        self,
        x: np.ndarray,
        logits: np.ndarray,
        batch: Batch,
        distances: Callable[[tuple[int, ...], np.ndarray], np.ndarray],
        expert_scales: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the experts' sum, with the shared one. `distances` settles a router's ties.

        It says how far each of some results [count, hidden] is from the hint, at (lane, token).
        """
        weights, moe, y = self.weights, self.spec, self.shared(x, batch)
        logits[~np.isfinite(logits)] = 0  # damaged weights are to be reported, not to stop this
        bias_name = f"{self.module}.router.e_score_correction_bias"
        bias = weights.read(bias_name) if moe.router.choice_bias else None
        taken, may, must = experts.choose(logits, moe, bias)
        batch.experts_reached.append(float(taken[0].any(axis=0).mean()))

        alone = replace(weights, threads=None)  # an expert is too small to split among threads
        mlp = MLP(alone, f"{self.module}.experts", moe.expert)

        def run(expert: int) -> tuple[int, np.ndarray, np.ndarray]:
            tokens = np.flatnonzero(may[:, :, expert].any(axis=0))
            inputs = x[:, tokens]
            if moe.router.weights_input:
                scores = experts.routing_weights(logits[:, tokens], np.array(True), moe.router)
                inputs = alone.round(inputs * scores[:, :, expert, None])
            scale = 1 if expert_scales is None else expert_scales[expert]
            return expert, tokens, scale * mlp.branch(inputs, batch.adapters[tokens], expert)

        outputs: list[dict[int, np.ndarray]] = [{} for _ in x[0]]  # by expert: [lanes, hidden]
        for expert, tokens, results in weights.map(run, np.flatnonzero(may.any((0, 1))).tolist()):
            for token, result in zip(tokens, results.swapaxes(0, 1), strict=True):
                outputs[token][expert] = result
        for lane, token in np.ndindex(x.shape[:2]):
            own, at = {e: result[lane] for e, result in outputs[token].items()}, (lane, token)
            choice = experts.Choice(taken[at], may[at], must[at])
            y[at] = experts.mix(logits[at], choice, own, y[at], partial(distances, at), moe)
        return weights.round(y)


class LatentMoE(MoE):
    def branch(self, x: np.ndarray, batch: Batch, hint: np.ndarray) -> np.ndarray:
        shared, widen = self.shared(x, batch), f"{self.module}.fc2_latent_proj"

        def distances(at: tuple[int, ...], sums: np.ndarray) -> np.ndarray:
            outputs = self.weights.linear(widen, sums[None], batch.adapters[[at[1]] * len(sums)])
            return np.linalg.norm(outputs[0] + shared[at] - hint[at], axis=1)

        routed = MoE(self.weights, self.module, replace(self.spec, shared_width=None))
        latent, logits = (self.linear(name, x, batch) for name in ("fc1_latent_proj", "router"))
        y = routed.mixture(latent, logits, batch, distances)
        return self.weights.round(shared + self.linear("fc2_latent_proj", y, batch))


class GatedSharedMoE(MoE):
    def shared(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        gate = sigmoid(self.linear("shared_expert_gate", x, batch))
        return self.weights.round(gate * super().shared(x, batch))


class ParallelMoE(MoE):
    spec: specs.ParallelMoE

    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
        beside: np.ndarray | None = None,
    ) -> np.ndarray:
        assert post_norm is not None and residual is not None and beside is not None
        router_norm, output_norm = (
            RMSNorm(self.weights, f"{self.module}.{name}", self.spec.own_norm)
            for name in ("router.norm", "output_norm")
        )
        logits = self.linear("router", router_norm(x), batch) * x.shape[-1] ** -0.5

        def distances(at: tuple[int, ...], sums: np.ndarray) -> np.ndarray:
            """Compare directions, since the block may go on to scale its output."""
            outputs = residual[at] + post_norm(beside[at] + output_norm(sums[None]))[0]
            return -(outputs @ batch.hint[at[1]]) / np.linalg.norm(outputs, axis=1)

        scales = self.weights.read(f"{self.module}.router.expert_scales")
        y = self.mixture(norm(x) if norm else x, logits, batch, distances, scales)
        return self.add_residual(self.weights.round(beside + output_norm(y)), post_norm, residual)


class LayerInputGate(Twin[specs.LayerInputGate]):
    def __call__(
        self,
        x: np.ndarray,
        batch: Batch,
        *,
        norm: RMSNorm | None = None,
        post_norm: RMSNorm | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        assert batch.layer_input is not None
        gates = self.linear("gate", norm(x) if norm else x, batch)
        inner = self.weights.round(gated(gates, batch.layer_input, "gelu_tanh"))
        return self.add_residual(self.linear("projection", inner, batch), post_norm, residual)
