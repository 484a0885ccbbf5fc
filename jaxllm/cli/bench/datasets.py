"""The prompts of a benchmark. Each dataset has the lengths that vLLM's of that name has."""

import math
import random
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxllm.cli.bench import values
from jaxllm.cli.parser import UsageError
from jaxllm.types.errors import ConfigError

# ShareGPT's turns are kept if their tokens are within these.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_TURN = 4, 1024, 2048
_MAX_RETOKENIZINGS = 10


class Sample(NamedTuple):
    prompt: str
    output_len: int


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn]


class _Custom(msgspec.Struct):
    prompt: str


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("dataset").add_argument

    def number(flag: str, default: int | None, help: str, kind: Any = values.positive) -> None:
        shown = "" if default is None else f" (default: {default})"
        add(flag, type=kind, default=default, metavar="N", help=help + shown)

    add("--dataset-name", choices=[*_DATASETS], help="By default random, or sharegpt with a path.")
    add("--dataset-path", metavar="FILE", help="ShareGPT's JSON, or JSON Lines with `prompt`.")
    number("--num-prompts", 1000, "A file with fewer is repeated.")
    number("--input-len", None, "Overrides --random-input-len.")
    number("--output-len", None, "Overrides each dataset's own.")
    number("--random-input-len", 1024, "A prompt's tokens, without the prefix.")
    number("--random-output-len", 128, "An answer's tokens.")
    add(
        "--random-range-ratio",
        type=values.ratio,
        default=0,
        metavar="X",
        help="Lengths vary by ±X.",
    )
    add("--random-prefix-len", "--prefix-len", type=values.count, default=0, help="Shared tokens.")
    number("--sharegpt-output-len", None, "By default that of the recorded answer.")
    number("--custom-output-len", 256, "An answer's tokens.")
    add("--skip-chat-template", action="store_true", help="Send custom prompts as they are.")
    number("--prefix-repetition-prefix-len", 256, "The tokens that prompts share.")
    number("--prefix-repetition-suffix-len", 256, "Each prompt's own tokens.")
    number("--prefix-repetition-num-prefixes", 10, "The different prefixes.")
    number("--prefix-repetition-output-len", 128, "An answer's tokens.")


def name_of(args: Namespace) -> str:
    name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    if (name in ("sharegpt", "custom")) != bool(args.dataset_path):
        raise UsageError(
            "--dataset-path goes with the datasets sharegpt and custom, which need it."
        )
    return name


def samples(args: Namespace, tokenizer: Any, seed: int) -> list[Sample]:
    """Draw --num-prompts samples. `tokenizer` is transformers'."""
    drawn = _DATASETS[name_of(args)](args, tokenizer, random.Random(seed))
    found = list(islice(cycle(drawn), args.num_prompts))
    if not found:
        raise ConfigError(f"{args.dataset_path} has no prompt that can be used.")
    return found


class _RandomTexts:
    def __init__(self, tokenizer: Any, rng: random.Random) -> None:
        self._tokenizer, self._rng = tokenizer, rng
        self._ids = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))

    def text(self, length: int, prefix: str = "") -> str:
        """Return the prefix and about `length` more tokens. Most ids do not survive as text."""
        ids = self._encode(prefix)
        total, text = len(ids) + length, prefix
        for _ in range(_MAX_RETOKENIZINGS):
            if len(ids) == total:
                break
            ids = ids[:total] + self._rng.choices(self._ids, k=max(0, total - len(ids)))
            text = self._tokenizer.decode(ids).replace("\ufffd", "?")
            ids = self._encode(text)
        return text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _random(args: Namespace, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    def about(length: int) -> int:
        spread = length * args.random_range_ratio
        return max(1, rng.randint(math.floor(length - spread), math.ceil(length + spread)))

    texts = _RandomTexts(tokenizer, rng)
    prefix = texts.text(args.random_prefix_len)
    length = (args.input_len or args.random_input_len) - tokenizer.num_special_tokens_to_add()
    output_len = args.output_len or args.random_output_len
    while True:
        yield Sample(texts.text(about(max(1, length)), prefix), about(output_len))


def _prefix_repetition(args: Namespace, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    texts = _RandomTexts(tokenizer, rng)
    length, count = args.prefix_repetition_prefix_len, args.prefix_repetition_num_prefixes
    prefixes = list(islice(cycle([texts.text(length) for _ in range(count)]), args.num_prompts))
    rng.shuffle(prefixes)
    for prefix in prefixes:
        prompt = texts.text(args.prefix_repetition_suffix_len, prefix)
        yield Sample(prompt, args.output_len or args.prefix_repetition_output_len)


def _sharegpt(args: Namespace, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    parse = partial(msgspec.json.decode, type=list[_Conversation])
    chats = [each.conversations for each in _read(args.dataset_path, parse, "ShareGPT's JSON")]
    pairs = [(turns[0].value, turns[1].value) for turns in chats if len(turns) > 1]
    rng.shuffle(pairs)
    fixed = args.output_len or args.sharegpt_output_len
    for prompt, answer in pairs:
        length, output_len = len(tokenizer.encode(prompt)), fixed or len(tokenizer.encode(answer))
        fits = _SHORTEST <= length <= _LONGEST_PROMPT and length + output_len <= _LONGEST_TURN
        if fits and (fixed or output_len >= _SHORTEST):
            yield Sample(prompt, output_len)


def _custom(args: Namespace, tokenizer: Any, rng: random.Random) -> Iterator[Sample]:
    def prompts(text: str) -> list[str]:
        return [
            msgspec.json.decode(line, type=_Custom).prompt
            for line in text.split("\n")
            if line.strip()
        ]

    found = _read(args.dataset_path, prompts, "JSON Lines with a text as `prompt`")
    if not (args.skip_chat_template or tokenizer.chat_template):
        raise UsageError("The tokenizer has no chat template. Add --skip-chat-template.")
    rng.shuffle(found)
    for prompt in found:
        if not args.skip_chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        yield Sample(prompt, args.output_len or args.custom_output_len)


def _read[T](name: str, parse: Callable[[str], T], form: str) -> T:
    try:
        return parse(Path(name).read_text("utf-8-sig"))
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ConfigError(f"{name} is not {form}: {error}.") from None


_DATASETS = {
    "random": _random,
    "prefix_repetition": _prefix_repetition,
    "sharegpt": _sharegpt,
    "custom": _custom,
}
