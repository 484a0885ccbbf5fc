"""Frontends without an engine, and a tokenizer in the style of Llama 2's and Mistral's."""

import string

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.models.resolve import resolve
from jaxllm.types.requests import EngineOutput

WORDS = ["▁Hello", "▁world", "world", "▁▁", "▁你", "好", "é", "\ufffd"]


def frontend_of(model, **options):
    return Frontend(resolve(EngineOptions.from_arguments(model=model, **options)))


def feed(generation, token_ids, finish_reason="length", *, index=0):
    """Play the engine: one token a step, going on after a stop string. Returns the deltas."""
    request_id = generation.requests[index].id
    reasons = [None] * (len(token_ids) - 1) + [finish_reason]
    deltas = [
        generation.update(EngineOutput(request_id, [token_id], reason))
        for token_id, reason in zip(token_ids, reasons, strict=True)
    ]
    return [delta for delta in deltas if delta is not None]


def write_sentencepiece_tokenizer(folder, *, metaspace=False):
    """Write a tokenizer that marks words with ▁, strips the first space, and has byte fallback."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = [("<s>", 0), ("</s>", 0), ("<unk>", 0)]
    pieces += [(piece, -1) for piece in [*WORDS, "▁", *string.ascii_letters]]
    pieces += [(f"<0x{byte:02X}>", -20) for byte in range(256)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    steps = [decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Metaspace(prepend_scheme="first"), *steps]
        if metaspace
        else [decoders.Replace("▁", " "), *steps, decoders.Strip(" ", 1, 0)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
    return folder
