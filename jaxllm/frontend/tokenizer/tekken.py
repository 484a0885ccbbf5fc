"""Repairs what the files of Tekken tokenizers leave out or get wrong."""

import json
from pathlib import Path
from typing import Any

_LEAST_TOKENS = 100_000  # Mistral's earlier, SentencePiece vocabularies are a third of this
_LLAMA_3_MARKS = ("'s|'t|'re|'ve|'m|'ll|'d", r"\p{N}{1,3}")  # of its pattern, however it is escaped
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# From id 0 on, in a tekken.json that lists none.
_IMPLIED_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def add_implied_special_tokens(tekken_file: Path) -> None:
    """Complete an older file in place, or transformers would need mistral-common to read it."""
    tekken = json.loads(tekken_file.read_bytes())
    if tekken.get("special_tokens") is None:
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": token} for rank, token in enumerate(_IMPLIED_SPECIAL_TOKENS)
        ]
        tekken_file.write_text(json.dumps(tekken))


def fix_split_pattern(backend: Any, *, whatever_the_vocabulary: bool) -> None:
    """Put Tekken's split pattern in the place of Llama 3's.

    A model of Mistral's architecture may also have Llama 3's own vocabulary, which keeps it.
    """
    from tokenizers import Regex, pre_tokenizers

    is_llama_3s = backend.token_to_id("<|begin_of_text|>") is not None
    is_tekken = backend.get_vocab_size() > _LEAST_TOKENS and not is_llama_3s
    steps = backend.pre_tokenizer
    if not (is_tekken or whatever_the_vocabulary) or not isinstance(steps, pre_tokenizers.Sequence):
        return
    pattern = json.loads(steps[0].__getstate__()).get("pattern", {}).get("Regex", "")
    if all(mark in pattern for mark in _LLAMA_3_MARKS):
        steps[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated")


def encode_as_mistral_does(tokenizer: Any) -> None:
    """Split a text by Tekken's pattern and begin it with BOS, whatever the other files say."""
    fix_split_pattern(tokenizer.backend_tokenizer, whatever_the_vocabulary=False)
    tokenizer.add_bos_token = True
