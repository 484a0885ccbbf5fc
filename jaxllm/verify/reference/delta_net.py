"""The twin of Gated DeltaNet."""

import numpy as np

from jaxllm.config import layers as specs
from jaxllm.verify.reference import delta_rule
from jaxllm.verify.reference.functions import sigmoid, silu
from jaxllm.verify.reference.layers import Batch, RMSNorm, Twin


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
