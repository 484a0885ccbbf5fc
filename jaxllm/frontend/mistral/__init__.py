"""Mistral's chat format, which `--tokenizer-mode mistral` puts in the place of a chat template."""

from jaxllm.frontend.mistral.chat import MistralChat

__all__ = ["MistralChat"]
