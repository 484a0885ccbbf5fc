"""Chooses a model's chat format."""

from jaxllm.config.options import EngineOptions
from jaxllm.frontend.chat import ChatTemplate
from jaxllm.frontend.chat_format import ChatFormat
from jaxllm.frontend.deepseek import DeepSeekChat
from jaxllm.frontend.harmony import HarmonyChat
from jaxllm.frontend.mistral import MistralChat
from jaxllm.frontend.tokenizer import Tokenizer


def chat_format_for(tokenizer: Tokenizer, options: EngineOptions) -> ChatFormat:
    template = ChatTemplate(tokenizer, options.chat_template)
    if options.tokenizer_mode == "mistral":
        return MistralChat(tokenizer, template, options)
    is_implied = not template.exists and not DeepSeekChat.missing_tokens(tokenizer)
    if options.tokenizer_mode == "deepseek_v32" or (
        options.tokenizer_mode == "auto" and is_implied
    ):
        return DeepSeekChat(tokenizer, template, options)
    return HarmonyChat.if_it_fits(tokenizer, template) or template
