"""Models with Harmony's tokenizer and no weights, and OpenAI's library as a reference.

The library needs OpenAI's `o200k_base.tiktoken`, and would download it. So its tests run only if
TIKTOKEN_ENCODINGS_BASE names a folder with that file, in which case it downloads nothing.
"""

import base64
import json
import os
import re
from functools import cache
from pathlib import Path

import pytest

from tests.server.reciter import write_model
from tests.tiny_models import SHAPE, byte_token

NAMES = [f"<|{name}|>" for name in ("return", "constrain", "channel", "start", "end", "message")]
NAMES += ["<|call|>", "<|endoftext|>"]
IDS = {name: SHAPE["vocab_size"] + index for index, name in enumerate(NAMES)}
TEMPLATE = "{{ raise_exception('<|channel|> is written by the format, not by this template') }}"

needs_library = pytest.mark.skipif(
    not os.environ.get("TIKTOKEN_ENCODINGS_BASE"), reason="needs TIKTOKEN_ENCODINGS_BASE"
)

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K_SPLIT = "|".join(
    [
        *(_WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*", r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def tokens(text):
    """The small tokenizer's ids. A name is its special token; one in «» is spelled out."""
    pieces = re.split(r"(«.*?»|<\|\w+\|>)", text)
    spelled = (
        [IDS[each]] if each in IDS else map(byte_token, each.strip("«»").encode())
        for each in pieces
    )
    return [token_id for piece in spelled for token_id in piece]


def add_format(folder):
    """Give a tiny model's tokenizer Harmony's tokens, after its own."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(NAMES)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_small_model(folder):
    """Write a model with a token for each byte. As in early copies, <|call|> is no stop token."""
    stops = [IDS["<|return|>"], IDS["<|endoftext|>"]]
    return _configured(add_format(write_model(folder)), max(IDS.values()) + 1, stops)


def write_real_vocabulary(folder):
    """Write a model with gpt-oss's vocabulary, converted as transformers does for the real one."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

    file = Path(os.environ["TIKTOKEN_ENCODINGS_BASE"], "o200k_base.tiktoken")
    letters = bytes_to_unicode()
    vocabulary = {
        "".join(letters[byte] for byte in base64.b64decode(token)): int(rank)
        for token, rank in map(str.split, file.read_text().splitlines())
    }
    cuts = ((each[:at], each[at:]) for each in vocabulary for at in range(1, len(each)))
    merges = [pair for pair in cuts if pair[0] in vocabulary and pair[1] in vocabulary]
    merges.sort(key=lambda pair: [vocabulary[each] for each in ("".join(pair), *pair)])
    converter = TikTokenConverter(pattern=_O200K_SPLIT)
    converter.extract_vocab_merges_from_model = lambda _: (vocabulary, merges)
    backend = converter.converted()
    backend.add_special_tokens([library().decode([each]) for each in range(199_998, 200_018)])
    write_model(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return _configured(folder, 201_088, [200_002, 199_999, 200_012])


@cache
def library():
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding

    assert os.environ["TIKTOKEN_ENCODINGS_BASE"]
    return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)


def _configured(folder, vocab_size, eos_token_ids):
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": vocab_size, "eos_token_id": eos_token_ids}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
