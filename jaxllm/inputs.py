"""The prompt types, under vLLM's import path."""

from jaxllm.types.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
