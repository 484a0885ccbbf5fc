"""Text and images in, text out: the tokenizer, chat templates, checks, and stop strings."""

from jaxllm.frontend.frontend import Frontend
from jaxllm.frontend.generation import Generation
from jaxllm.frontend.prompt import Prompt
from jaxllm.frontend.tokenizer.encoding import Overflow

__all__ = ["Frontend", "Generation", "Overflow", "Prompt"]
