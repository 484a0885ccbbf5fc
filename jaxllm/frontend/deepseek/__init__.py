"""DeepSeek V3.2's chat format, which its checkpoint defines in code and not in a template."""

from jaxllm.frontend.deepseek.chat import DeepSeekChat

__all__ = ["DeepSeekChat"]
