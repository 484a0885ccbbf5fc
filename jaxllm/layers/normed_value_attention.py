"""Attention with a norm on its values, which may be the projected keys."""

from jaxllm.config import layers as specs
from jaxllm.layers.attention import Attention
from jaxllm.parallel.sharding import Layout


class NormedValueAttention(Attention):
    value_norm = True

    def __init__(self, layout: Layout, spec: specs.NormedValueAttention) -> None:
        self.parts = "qk" if spec.values_from_keys else "qkv"
        super().__init__(layout, spec)
