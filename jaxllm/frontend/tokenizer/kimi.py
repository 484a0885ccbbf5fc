"""Builds Kimi's tokenizer from its tiktoken file, in the place of the code that comes with it."""

import json
from base64 import b64decode
from pathlib import Path

from jaxllm.config import files
from jaxllm.config.settings import Settings
from jaxllm.types.errors import ConfigError

# A tiktoken file holds only the vocabulary. These modules have the split pattern below.
_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
_RESERVED = 256  # ids after the vocabulary, of which tokenizer_config.json names some
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"\p{{Han}}+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_named_by(settings: Settings) -> bool:
    """Whether tokenizer_config.json asks for Kimi's code."""
    return any(module in json.dumps(settings.get("auto_map")) for module in _MODULES)


def write_full_tokenizer(folder: Path, settings: Settings) -> None:
    """Write tokenizer.json, from the tiktoken file and the added tokens of `settings`."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _ranks(folder / files.TIKTOKEN)

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own reader keeps a copy of each file, by its path

    tokenizer = Converter(pattern=_PATTERN).converted()
    named = settings.section("added_tokens_decoder")
    for token_id in range(len(ranks), len(ranks) + _RESERVED):
        token = named.section(str(token_id))
        content = token.text("content", f"<|reserved_token_{token_id}|>")
        tokenizer.add_tokens([AddedToken(content, normalized=False, special=token.flag("special"))])
    tokenizer.save(str(folder / files.FULL_TOKENIZER))


def _ranks(file: Path) -> dict[bytes, int]:
    try:
        lines = (line.split() for line in file.read_bytes().splitlines() if line)
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        ranks = {}
    has_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_bytes or sorted(ranks.values()) != list(range(len(ranks))):
        raise ConfigError(f"{file.name} is damaged")
    return ranks
