"""What the benchmarks that run `LLM` in their own process share."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.cli import flags, vllm_flags
from jaxllm.cli.bench import values
from jaxllm.cli.parser import UsageError
from jaxllm.types.sampling import SamplingParams

if TYPE_CHECKING:
    from jaxllm.llm import LLM


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--n", type=values.positive, default=1, help="Answers for each prompt.")
    parser.add_argument("--disable-detokenize", action="store_true", help="Make no text.")
    parser.add_argument("--output-json", metavar="FILE", help="Also write the results here.")
    flags.add(parser, "engine", flags.engine_flags())
    vllm_flags.add(parser)


def start(args: Namespace) -> LLM:
    from jaxllm.llm import LLM

    vllm_flags.review(args)
    if args.output_json and not Path(args.output_json).parent.is_dir():
        raise UsageError(f"The folder of --output-json {args.output_json!r} does not exist.")
    model = flags.engine_options(args).model
    return LLM(**flags.given(args, flags.engine_flags()) | {"model": model})


def sampling(args: Namespace, output_len: int) -> SamplingParams:
    return SamplingParams(
        n=args.n, max_tokens=output_len, ignore_eos=True, detokenize=not args.disable_detokenize
    )


def check_lengths(wanted: list[int], outputs: list[Any]) -> None:
    """Refuse to report on answers that the context has cut short."""
    for length, output in zip(wanted, outputs, strict=True):
        if (made := len(output.outputs[0].token_ids)) < length:
            raise UsageError(
                f"The context ended an answer after {made} of its {length} tokens. Raise "
                "--max-model-len, or shorten the prompts or the answers."
            )


def save(args: Namespace, results: dict[str, Any]) -> None:
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(results, indent=4) + "\n")
