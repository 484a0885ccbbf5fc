"""A tokenizer for a model that has only a config: bytes, and then made-up words."""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END = "</s>"
CHAT_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
TEMPLATE_TOKENS = len("user: \n")  # around one message. With no merges, each byte is a token.


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    words = (
        "Ġ" + "".join(letters)  # a space, in the byte-level alphabet
        for length in count(1)
        for letters in product(ascii_lowercase, repeat=length)
    )
    pieces = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += islice(words, vocab_size - len(pieces))
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder
