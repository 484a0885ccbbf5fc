"""Harmony, the chat format of gpt-oss: a series of messages, each with a header and a channel.

    <|start|>assistant<|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

`prompts` and `signatures` write a conversation. `reader` finds the messages in a model's output,
and `answers` makes them reasoning, content and tool calls, under the rules of `grammar`.
"""

from jaxllm.frontend.harmony.chat import PARSER_NAMES, HarmonyChat

__all__ = ["PARSER_NAMES", "HarmonyChat"]
