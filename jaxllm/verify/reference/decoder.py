"""The language model, a layer at a time, over whole sequences and with no cache."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jaxllm.config.model import LayerConfig
from jaxllm.types.requests import Tile
from jaxllm.verify.reference import experts
from jaxllm.verify.reference.functions import attend, gelu_tanh, log_softmax, rotate, silu
from jaxllm.verify.reference.weights import HEAD, Weights


class Text(NamedTuple):
    token_ids: Sequence[int]
    adapter: str = ""
    tiles: Sequence[Tile] = ()


class Decoder:
    """The texts lie end to end, so each weight is read once. `x` is [lanes, tokens, hidden]."""

    def __init__(self, weights: Weights, texts: Sequence[Text]) -> None:
        self._weights, self._model, self._texts = weights, weights.stored.model, texts
        lengths = [len(text.token_ids) for text in texts]
        self.rows = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        self._positions = np.concatenate([np.arange(length) for length in lengths])
        self._owners = np.repeat([text.adapter for text in texts], lengths)
        self.experts_reached: list[float] = []  # the share of them, in each layer that has run

    def embed(self) -> np.ndarray:
        """[tokens, hidden], with no lanes, and with no features in the places of tiles."""
        token_ids = np.concatenate([text.token_ids for text in self._texts])
        return self._weights.look_up(token_ids, self._owners) * self._model.embedding_scale

    def layer(self, index: int, x: np.ndarray, hint: np.ndarray) -> np.ndarray:
        """`hint` [tokens, hidden] is another's output, which only settles a router's ties."""
        weights, model, layer = self._weights, self._model, self._model.layers[index]
        block = f"model.layers.{index}"

        def norm(name: str, x: np.ndarray) -> np.ndarray:
            return weights.rms_norm(f"{block}.{name}_layernorm", x)

        def add(x: np.ndarray, branch: np.ndarray, last_norm: str) -> np.ndarray:
            branch = norm(last_norm, branch) if model.branch_norms else branch
            return weights.round(x + model.residual_scale * branch)

        attended = self._attention(f"{block}.self_attn", layer, norm("input", x))
        x = add(x, attended, "post_attention")
        inputs = norm("pre_feedforward" if model.branch_norms else "post_attention", x)
        if layer.sparse:
            fed = self._mixture(f"{block}.mlp", inputs, (hint - x) / model.residual_scale)
        else:
            fed = self._mlp(weights, f"{block}.mlp", inputs, self._owners)
        return add(x, fed, "post_feedforward")

    def logprobs(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """[lanes, rows, vocabulary], from the last layer's output."""
        normed = self._weights.rms_norm("model.norm", x[:, rows])
        logits = self._weights.linear(HEAD, normed, self._owners[rows])
        return log_softmax(logits * self._model.logit_scale)

    def _attention(self, module: str, layer: LayerConfig, x: np.ndarray) -> np.ndarray:
        weights, model = self._weights, self._model

        def heads(name: str) -> np.ndarray:
            y = weights.linear(f"{module}.{name}_proj", x, self._owners)
            return y.reshape(*x.shape[:2], -1, model.head_dim)

        def placed(name: str) -> np.ndarray:
            y, rope = heads(name), model.rope_of(layer)
            if layer.qk_norm:
                y = weights.rms_norm(f"{module}.{name}_norm" * (layer.qk_norm == "learned"), y)
            if layer.rotates:
                angles = np.outer(self._positions.astype("f4"), np.array(rope.frequencies, "f4"))
                y = rotate(y, angles, interleaved=rope.interleaved)
                y *= 1 if layer.qk_norm == "unit" else rope.magnitude  # that norm comes after
            return weights.round(y)

        queries, keys, values = placed("q"), placed("k"), heads("v")
        weights.through_cache(module, keys, values)
        queries *= model.attention_scale or model.head_dim**-0.5
        if warming := layer.temperature:
            periods = (self._positions[:, None, None] + 1) // warming.period
            queries *= 1 + warming.gain * np.log(1 + periods)
        each = [
            attend(queries[:, rows], keys[:, rows], values[:, rows], weights.map, visible)
            for text, rows in zip(self._texts, self.rows, strict=True)
            for visible in [self._visible(text, layer)]
        ]
        attended = weights.round(np.concatenate(each, axis=1))
        return weights.linear(f"{module}.o_proj", attended, self._owners)

    def _visible(self, text: Text, layer: LayerConfig) -> np.ndarray:
        """[queries, keys]."""
        key = np.arange(len(text.token_ids))
        query, vision = key[:, None], self._model.vision
        visible = key <= query
        if vision and vision.bidirectional:
            for tile in text.tiles:
                own = slice(tile.start, tile.start + vision.tokens_per_tile)
                visible[own, own] = True
        if span := layer.window:
            size = span.size
            visible &= key // size == query // size if span.chunked else key > query - size
        return visible

    def _mlp(
        self,
        weights: Weights,
        module: str,
        x: np.ndarray,
        owners: np.ndarray,
        expert: int | None = None,
    ) -> np.ndarray:
        gate, up = (weights.linear(f"{module}.{p}_proj", x, owners, expert) for p in ("gate", "up"))
        activation = silu if self._model.activation == "silu" else gelu_tanh
        inner = weights.round(activation(gate) * up)
        return weights.linear(f"{module}.down_proj", inner, owners, expert)

    def _mixture(self, module: str, x: np.ndarray, hint: np.ndarray) -> np.ndarray:
        moe, owners = self._model.moe, self._owners
        assert moe is not None
        y = (
            self._mlp(self._weights, f"{module}.shared_expert", x, owners)
            if moe.shared_width
            else 0 * x
        )
        logits = self._weights.linear(f"{module}.router", x, owners)
        logits[~np.isfinite(logits)] = 0  # damaged weights are to be reported, not to stop this
        may, must = experts.candidates(logits, moe.experts_per_token)
        chosen = np.argsort(-logits[0])[:, : moe.experts_per_token]
        self.experts_reached.append(len(np.unique(chosen)) / moe.num_experts)

        alone = replace(self._weights, threads=None)  # an expert is too small to share out

        def run(expert: int) -> tuple[int, np.ndarray, np.ndarray]:
            tokens = np.flatnonzero(may[:, :, expert].any(axis=0))
            inputs = x[:, tokens]
            if moe.gates_input:
                routing_weights = experts.routing_weights(logits[:, tokens], np.array(True), moe)
                inputs = alone.round(inputs * routing_weights[:, :, expert, None])
            return (
                expert,
                tokens,
                self._mlp(alone, f"{module}.experts", inputs, owners[tokens], expert),
            )

        outputs: list[dict[int, np.ndarray]] = [{} for _ in owners]  # by expert: [lanes, hidden]
        needed = np.flatnonzero(may.any(axis=(0, 1))).tolist()
        for expert, tokens, results in self._weights.map(run, needed):
            for token, result in zip(tokens, results.swapaxes(0, 1), strict=True):
                outputs[token][expert] = result
        for lane, token in np.ndindex(x.shape[:2]):
            own, at = {e: result[lane] for e, result in outputs[token].items()}, (lane, token)
            y[at] += experts.mix(logits[at], may[at], must[at], own, hint[at] - y[at], moe)
        return self._weights.round(y)
