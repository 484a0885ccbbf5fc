"""Attention over the keys and values that an earlier layer has cached."""

from jaxllm.layers.attention import Attention


class SharedKVAttention(Attention):
    """It is handed that layer's pages, and is loaded with that layer's `cache_scales`."""

    parts = "q"
