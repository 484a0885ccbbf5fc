"""EAGLE-3 in plain torch, over whole sequences and with no cache. It shares no code with jaxllm."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file


class Eagle3Reference:
    """A head from its folder. `target` is a model of transformers'."""

    def __init__(self, folder: Path, target: Any, window: int | None = None) -> None:
        pickle = folder / "pytorch_model.bin"
        stored = torch.load(pickle) if pickle.exists() else load_file(folder / "model.safetensors")
        self.weights = {
            name.removesuffix(".weight").removeprefix("midlayer.").removeprefix("layers.0."): each
            for name, each in stored.items()
        }
        config = json.loads((folder / "config.json").read_text())
        nested = config.get("transformer_layer_config", {}) | config.get("eagle_config", {})
        self.config, self.target, self.window = config | nested, target, window

    def features(self, token_ids: list[int]) -> torch.Tensor:
        return self.joined(self.taps(token_ids))

    def taps(self, token_ids: list[int]) -> Any:
        decoder = self.target.get_decoder()
        states = decoder(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        return [states[n][0] for n in self.config["eagle_aux_hidden_state_layer_ids"]]

    def joined(self, taps: Any) -> torch.Tensor:
        if self.config.get("norm_before_fc"):
            taps = self._norm("input_norm", torch.hstack(taps)).chunk(3, dim=1)
        if self.config.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{n}", tap) for n, tap in enumerate(taps)]
        return self._linear("fc", torch.hstack(taps))

    def run(self, features: torch.Tensor, next_ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each position's logits over the target's vocabulary, and its next features."""
        table = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight)
        normed = self._norm("hidden_norm", features)
        both = torch.hstack([self._norm("input_layernorm", table[next_ids]), normed])
        x = (normed if self.config.get("norm_before_residual") else features) + self._attend(both)
        y = self._norm("post_attention_layernorm", x)
        gate = torch.nn.functional.silu(self._linear("mlp.gate_proj", y))
        x = x + self._linear("mlp.down_proj", gate * self._linear("mlp.up_proj", y))
        own = self._linear("lm_head", self._norm("norm", x))
        logits = torch.full((len(x), len(table)), -torch.inf)
        logits[:, torch.arange(own.shape[1]) + self.weights.get("d2t", 0)] = own
        return logits, self._norm("norm", x) if self.config.get("norm_output") else x

    def _attend(self, x: torch.Tensor) -> torch.Tensor:
        dim, positions = self.config["head_dim"], torch.arange(len(x))
        q, k, v = (
            self._linear(f"self_attn.{part}_proj", x).view(len(x), -1, dim).transpose(0, 1)
            for part in "qkv"
        )
        angles = positions[:, None] * self.config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
        q, k = (
            t * cos + torch.cat([-t[..., dim // 2 :], t[..., : dim // 2]], -1) * sin for t in (q, k)
        )
        distance = positions[:, None] - positions
        seen = (distance >= 0) & (distance < (self.window or len(x)))
        heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self._linear("self_attn.o_proj", heads.transpose(0, 1).flatten(1))

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weights[name].T

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        scale = (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return self.weights[name] * x * scale


def draft_logits(reference: Any, token_ids: list[int], drafts: list[int]) -> np.ndarray:
    """Return the logits of the token that follows `token_ids` and then these draft tokens."""
    features, next_ids = reference.features(token_ids[:-1]), token_ids[1:]
    logits, following = reference.run(features, next_ids)
    for token_id in drafts:
        features, next_ids = torch.vstack([features, following[-1:]]), [*next_ids, token_id]
        logits, following = reference.run(features, next_ids)
    return logits[-1].numpy()
