"""The NumPy twin of Mamba-2, a token at a time."""

import numpy as np

from jaxllm.config import mamba as specs
from jaxllm.verify.reference.delta_rule import convolve
from jaxllm.verify.reference.functions import silu
from jaxllm.verify.reference.layers import Batch, RMSNorm, Twin


class Mamba2(Twin[specs.Mamba2]):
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
        spec, projected = self.spec, self.linear("in_proj", norm(x) if norm else x, batch)
        z, xbc, dt = np.split(projected, [spec.num_heads * spec.head_dim, -spec.num_heads], axis=-1)
        each = [self._scan(xbc[:, rows], dt[:, rows]) for rows in batch.rows]
        groups = (np.concatenate(each, axis=1) * silu(z)).reshape(*x.shape[:2], spec.groups, -1)
        groups /= np.sqrt(np.mean(groups * groups, axis=-1, keepdims=True) + spec.norm.eps)
        y = self.weights.round(groups.reshape(z.shape) * self._read("norm.weight"))
        return self.add_residual(self.linear("out_proj", y, batch), post_norm, residual), state

    def _scan(self, xbc: np.ndarray, dt: np.ndarray) -> np.ndarray:
        """Return one text's [lanes, tokens, heads * head dim], with dt [lanes, tokens, heads]."""
        spec, (lanes, tokens, heads), rounded = self.spec, dt.shape, self.weights.round
        mixed = convolve(xbc, self._read("conv1d.weight"))
        mixed = rounded(silu(mixed + (self._read("conv1d.bias") if spec.conv_bias else 0)))
        x = mixed[..., : heads * spec.head_dim].reshape(lanes, tokens, heads, 1, -1)
        shared = mixed[..., heads * spec.head_dim :].reshape(lanes, tokens, 2, spec.groups, 1, -1)
        b, c = (shared[:, :, half].repeat(heads // spec.groups, axis=2) for half in (0, 1))
        steps = np.logaddexp(0, dt + self._read("dt_bias")).clip(*spec.step_limits)
        decays = np.exp(-np.exp(self._read("A_log")) * steps)[..., None, None]
        written, y = rounded(steps[..., None, None] * x), self._read("D")[:, None, None] * x
        state = np.zeros((lanes, heads, spec.state_dim, spec.head_dim), np.float32)
        for t in range(tokens):
            state *= decays[:, t]
            state += b[:, t].swapaxes(-1, -2) * written[:, t]
            y[:, t] += c[:, t] @ state
        return rounded(y.reshape(lanes, tokens, -1))

    def _read(self, name: str) -> np.ndarray:
        return self.weights.read(f"{self.module}.{name}")
