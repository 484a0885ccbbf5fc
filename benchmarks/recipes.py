"""Passes the `vllm serve` commands in a checkout of vllm-project/recipes through our flags.

It takes those for NVIDIA GPUs and for the families that are served. No model is read.
"""

import argparse
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from jaxllm.cli import build_parser, serve
from jaxllm.types.errors import JaxllmError

# By the file's path, as a recipe does not give its model's architecture.
SERVED = re.compile(
    r"/(Llama|gemma-?[34]|Qwen(2\.5|3)(?!-(ASR|TTS))|Phi-4|gpt-oss|granite|MiniMax-M2|MiniCPM5"
    r"|GLM(5?\.md|-[45][.\d]*(-Flash)?\.yaml)|DeepSeek-(R1|V3)|Kimi-K2|Ministral|Mistral-Medium"
    r"|(NVIDIA-)?Nemotron-(?!.*(Omni|VL)))",
    re.IGNORECASE,
)
_OTHER_HARDWARE = re.compile(
    r"rocm|aiter|\bamd\b|\bmi\d{3}x?\b|\bhip_|\btpu|\bxpu|xeon|\bintel\b|gaudi|ascend|\bnpu|_cpu_",
    re.I,
)
_SHELL_OPERATOR = re.compile(r"\d?>|[|&;]")
_VARIABLE = re.compile(r"\$\{?\w+|\$\(|<[\w -]+>|^\.\.\.$")


class Command(NamedTuple):
    recipe: str
    words: tuple[str, ...]


def commands(root: Path) -> Iterator[Command]:
    """Yield each guide's commands for NVIDIA GPUs, by their own text and the headings above."""
    for path in sorted([*root.glob("*/*.md"), *root.glob("models/*/*.yaml")]):
        text = path.read_text()
        guide = text if path.suffix == ".md" else yaml.safe_load(text).get("guide") or ""
        headings: dict[int, str] = {0: path.name}
        for index, part in enumerate(re.split(r"^[ >]*```.*$", guide, flags=re.MULTILINE)):
            if index % 2 == 0:
                for marks, title in re.findall(r"^ *(#+) (.*)", part, re.MULTILINE):
                    headings = {
                        level: each for level, each in headings.items() if level < len(marks)
                    }
                    headings[len(marks)] = title
            elif not _OTHER_HARDWARE.search(" ".join([*headings.values(), part])):
                for words in _words(part):
                    yield Command(str(path.relative_to(root)), words)


def _words(block: str) -> Iterator[tuple[str, ...]]:
    block = re.sub(r"\\[ \t]*\n", " ", block)
    for found in re.finditer(
        r"""^[^#\n]*?\bvllm serve\b((?:'[^']*'|"[^"]*"|[^\n])*)""", block, re.M
    ):
        try:
            words = shlex.split(found[1], comments=True)
        except ValueError:
            continue
        end = next((at for at, word in enumerate(words) if _SHELL_OPERATOR.match(word)), len(words))
        if words and not {"--omni", "--config"} & {*words}:  # the latter's file is not here
            yield tuple(words[:end])


def _filled(words: tuple[str, ...]) -> list[str]:
    """Drop each flag whose value is a shell's variable or a blank to fill in."""
    kept: list[str] = []
    for word in words:
        if not _VARIABLE.search(word):
            kept.append(word)
        elif kept and kept[-1].startswith("-") and "=" not in kept[-1] and word[0] not in "-.":
            kept.pop()
    return kept


def refusal(words: tuple[str, ...]) -> str | None:
    try:
        serve.read_options(build_parser().parse_args(["serve", *_filled(words)]))
    except JaxllmError as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("checkout", type=Path)
    found = commands(parser.parse_args().checkout)
    distinct = {each.words: each.recipe for each in found if SERVED.search(each.recipe)}
    stopped = defaultdict(list)
    for words, recipe in distinct.items():
        if (message := refusal(words)) is not None:
            stopped[message].append(recipe)
    for message, recipes in sorted(stopped.items(), key=lambda each: -len(each[1])):
        print(f"{len(recipes)}: {message}\n    {', '.join(dict.fromkeys(recipes))}")
    passed = len(distinct) - sum(map(len, stopped.values()))
    print(f"{passed} of {len(distinct)} commands get through their flags.")


if __name__ == "__main__":
    main()
